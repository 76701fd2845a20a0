"""Runs a one-image ONNX graph on OpenVINO."""

import os
import threading
from typing import Any

import torch
from torch import Tensor

from .extras import require_openvino

_HINTS = {"bfloat16": ("BF16", "bf16"), "int8": ("BF16", "bf16"), "float16": ("FP16", "f16")}
_started_in: list[int] = []  # The process in which OpenVINO's threads live.


def refuse_after_fork() -> None:
    if not _started_in:
        _started_in.append(os.getpid())
    if _started_in != [os.getpid()]:
        raise RuntimeError(
            "An optimized module cannot run in a process that was forked after OpenVINO had started. "
            "Start the workers with 'spawn' or 'forkserver', or call optimize only inside them"
        )


def capabilities() -> list[str]:
    return require_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def precision_hint(precision: str, capabilities: list[str]) -> str:
    """float32 for a type that the processor lacks, which OpenVINO would emulate or swap for another."""
    capability, hint = _HINTS.get(precision, ("", ""))
    return hint if capability in capabilities else "f32"


class OpenVINOEngine:
    """A small batch goes image by image on all threads. A large one gives each thread whole images, which is faster."""

    def __init__(self, graph: bytes, precision: str) -> None:
        self._graph, self._precision = graph, precision
        self._threads = torch.get_num_threads()
        self._compiled: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._graph, self._precision)

    def _with_streams(self, streams: int) -> Any:
        with self._lock:
            if streams not in self._compiled:
                core = require_openvino().Core()
                config = {
                    "INFERENCE_PRECISION_HINT": precision_hint(self._precision, capabilities()),
                    "INFERENCE_NUM_THREADS": self._threads,
                    "NUM_STREAMS": streams,
                    "ENABLE_CPU_PINNING": False,
                }
                self._compiled[streams] = core.compile_model(core.read_model(self._graph), "CPU", config)
            return self._compiled[streams]

    def __call__(self, images: Tensor) -> list[Tensor]:
        refuse_after_fork()
        pixels = images.detach().float().contiguous().numpy()
        whole_rounds = len(pixels) - len(pixels) % self._threads
        results = []
        for part, streams in ((pixels[:whole_rounds], self._threads), (pixels[whole_rounds:], 1)):
            # Requests are not shared, so any number of threads may call at once.
            requests = [self._with_streams(streams).create_infer_request() for _ in part]
            for request, image in zip(requests, part, strict=True):
                request.start_async(image[None], share_inputs=True)
            for request in requests:
                request.wait()
                results.append([torch.from_numpy(output.data.copy()) for output in request.output_tensors])
        return [torch.cat(outputs) for outputs in zip(*results, strict=True)]
