"""Importing the optional dependencies."""

import importlib
import sys
from typing import Any


def require(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f'This needs {module}: in timm-cat\'s checkout, run pip install ".[{extra}]"') from error


def require_openvino() -> Any:
    """Importing OpenVINO sends a usage event, unless its telemetry package is absent: then it uses a stub."""
    if "openvino_telemetry" in sys.modules:
        return require("openvino", "openvino")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    try:
        return require("openvino", "openvino")
    finally:
        del sys.modules["openvino_telemetry"]
