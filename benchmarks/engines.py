"""A peer through ONNX Runtime and OpenVINO, each with the settings that are fastest for it at a batch size."""

import logging
import timeit
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn

from timm_cat.engines.extras import require, require_openvino

Run = Callable[[Tensor], Tensor]
Build = Callable[[int], Run]  # From the number of streams among which the cores are shared.


def _onnx_runtime(graph: Path, streams: int) -> Run:
    runtime = require("onnxruntime", "bench")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads() // streams
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or its idle threads slow the others.
    session, pool = runtime.InferenceSession(graph, options), ThreadPoolExecutor(streams)

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {"x": images.numpy()})[0])

    return run if streams == 1 else lambda images: torch.cat(list(pool.map(run, images.split(1))))


def _openvino(graph: Any, hints: dict[str, str], streams: int) -> Run:
    openvino = require_openvino()
    config = hints | {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "NUM_STREAMS": streams}
    compiled = openvino.Core().compile_model(graph, "CPU", config)
    if streams == 1:
        return lambda images: torch.from_numpy(compiled(images.numpy(), share_inputs=True)[0])
    queue, outputs = openvino.AsyncInferQueue(compiled, 2 * streams), {}
    queue.set_callback(lambda request, index: outputs.update({index: request.output_tensors[0].data.copy()}))

    def run(images: Tensor) -> Tensor:
        for index, image in enumerate(images.split(1)):
            queue.start_async(image.numpy(), index, share_inputs=True)
        queue.wait_all()
        return torch.from_numpy(np.concatenate([outputs[index] for index in range(len(images))]))

    return run


def _builds(model: nn.Module, calibration: list[Tensor], folder: Path) -> dict[str, Build]:
    """For batches like those of `calibration`."""
    floats, ints = (folder / f"{kind}{len(calibration[0])}.onnx" for kind in ("float", "int8"))
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(), mock.patch.dict("os.environ", NNCF_CI="1"):  # Turns its telemetry off.
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (calibration[0],), floats, input_names=["x"], opset_version=20, dynamo=False)
        quantization = require("onnxruntime.quantization", "bench")
        quantization.quantize_dynamic(floats, ints, op_types_to_quantize=["MatMul"], per_channel=True)
        graph, nncf = require_openvino().Core().read_model(floats), require("nncf", "bench")
        batches = nncf.Dataset([batch.numpy() for batch in calibration])
        static = nncf.quantize(graph, batches, model_type=nncf.ModelType.TRANSFORMER)
    logging.disable(logging.NOTSET)
    return {
        "ONNX Runtime float32": partial(_onnx_runtime, floats),
        "OpenVINO float32": partial(_openvino, floats, {"INFERENCE_PRECISION_HINT": "f32"}),
        "OpenVINO default": partial(_openvino, floats, {}),
        "ONNX Runtime int8": partial(_onnx_runtime, ints),
        "OpenVINO NNCF int8": partial(_openvino, static, {}),
    }


def peer_engines(model: nn.Module, calibration: Tensor, batch: int, folder: Path) -> dict[int, dict[str, Run]]:
    """For one image and for `batch`, which runs whole or as an image on each core, whichever is faster."""
    single, whole = (_builds(model, list(calibration.split(size)), folder) for size in (1, batch))

    def seconds(run: Run) -> float:
        return min(timeit.repeat(lambda: run(calibration[:batch]), number=1, repeat=3))

    cores = torch.get_num_threads()
    return {
        1: {name: build(1) for name, build in single.items()},
        batch: {name: min(whole[name](1), single[name](cores), key=seconds) for name in single},
    }
