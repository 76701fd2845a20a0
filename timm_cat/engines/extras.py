"""Importing the optional dependencies."""

import importlib
import importlib.util
import os
import sys
from typing import Any

_PACKAGES = {"onnx": ("onnx", "onnxscript", "onnxruntime"), "openvino": ("onnx", "onnxscript", "openvino")}


def missing(extra: str) -> list[str]:
    return [package for package in _PACKAGES[extra] if importlib.util.find_spec(package) is None]


def _lacking(packages: list[str], extra: str) -> ImportError:
    return ImportError(f"This needs timm-cat's `{extra}` extra. To add it, run: pip install {' '.join(packages)}")


def check_extra(extra: str) -> None:
    if packages := missing(extra):
        raise _lacking(packages, extra)


def require(module: str, extra: str) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it on import, which other extras cause.
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise _lacking([module.partition(".")[0]], extra) from error


def require_openvino() -> Any:
    """Importing OpenVINO sends a usage event, unless its telemetry package is absent: then it uses a stub."""
    if "openvino_telemetry" in sys.modules:
        return require("openvino", "openvino")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        del sys.modules["openvino_telemetry"]
