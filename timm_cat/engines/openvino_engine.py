"""Runs a one-image ONNX graph on OpenVINO."""

import threading
from typing import Any

import torch
from torch import Tensor

from .extras import require_openvino

# OpenVINO would otherwise pick bfloat16 wherever the processor has it. It computes in float32 what the processor lacks.
_PRECISION_HINTS = {"float32": "f32", "int8": "f32", "bfloat16": "bf16", "float16": "f16"}


class OpenVINOEngine:
    """A small batch goes image by image on all threads. A large one gives each thread whole images, which is faster."""

    def __init__(self, graph: bytes, precision: str) -> None:
        self._core = require_openvino().Core()
        self._graph = self._core.read_model(graph)
        self._threads = torch.get_num_threads()
        self._config = {
            "INFERENCE_PRECISION_HINT": _PRECISION_HINTS[precision],
            "INFERENCE_NUM_THREADS": self._threads,
            "ENABLE_CPU_PINNING": False,
        }
        self._compiled: dict[int, Any] = {}
        self._lock = threading.Lock()

    def _with_streams(self, streams: int) -> Any:
        with self._lock:
            if streams not in self._compiled:
                config = self._config | {"NUM_STREAMS": streams}
                self._compiled[streams] = self._core.compile_model(self._graph, "CPU", config)
            return self._compiled[streams]

    def __call__(self, images: Tensor) -> list[Tensor]:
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
