"""ONNX files whose batch, height and width are free."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..files import check_output_file, place, staged
from ..layers.options import check_choice
from ..loading.labels import class_names
from ..weights.description import classifier_width, score_function
from ..weights.preprocessing import data_config, whole_model
from .agreement import FLAT_OUTPUT_RMS, as_list, check_agreement
from .extras import check_extra, require
from .frozen import freeze_
from .int8 import PORTABLE
from .onnx_graph import free_size_example, to_onnx
from .optimize import inference_copy
from .quantize import quantize_

PRECISIONS = ("float32", "float16", "int8")


class _Float32Ends(nn.Module):
    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.model = model.to(dtype)
        self.dtype = dtype

    def forward(self, images: Tensor) -> list[Tensor]:
        return [output.float() for output in as_list(self.model(images.to(self.dtype)))]


def _output_names(model: Any, count: int) -> list[str]:
    if hasattr(model, "out_indices"):
        return [f"features_{index}" for index in range(count)]
    return ["logits" if classifier_width(model) else "features"]


def _spell_out_constants(onnx: Any, graph: Any) -> None:
    """ONNX Runtime's shape inference, and so its `quant_pre_process`, knows only constants that are tensors."""
    for node in graph.node:
        if node.op_type == "Constant" and (attribute := node.attribute[0]).name != "value":
            value = np.array(onnx.helper.get_attribute_value(attribute), "int64" if "int" in attribute.name else "f4")
            attribute.CopyFrom(onnx.helper.make_attribute("value", onnx.numpy_helper.from_array(value)))


@torch.inference_mode(False)  # int8 measures its error with a backward pass.
@torch.no_grad()
def export_onnx(model: Any, path: str | os.PathLike[str], precision: str = "float32", force: bool = False) -> None:
    """Writes the file only once ONNX Runtime has reproduced the model's outputs from it, at three sizes.

    Its input and outputs are float32 in every precision. Its metadata holds the preprocessing and the class names.
    """
    check_choice("precision", precision, PRECISIONS)
    target = Path(path)
    check_output_file(target, force)
    check_extra("onnx")
    onnx, runtime = require("onnx", "onnx"), require("onnxruntime", "onnx")

    with staged(target) as new:
        model = inference_copy(model).cpu()
        config = data_config(model)
        channels, *size = config["input_size"]
        generator = torch.Generator().manual_seed(0)
        shapes = ((1, *size), (3, 97, 130), (2, 20, 3))
        probes = [torch.randn(batch, channels, height, width, generator=generator) for batch, height, width in shapes]
        expected = [as_list(model(probe)) for probe in probes]
        metadata = {"preprocessing": config, "input_img_mode": whole_model(model).input_img_mode or "auto"}
        if hasattr(model, "num_classes"):
            metadata |= {"labels": class_names(model), "scores": score_function(model)}

        example = free_size_example(model, batch=2)
        if precision == "int8":
            freeze_(model)
            quantize_(model, PORTABLE, (channels, *size), [])
        graph = to_onnx(
            _Float32Ends(model, torch.float16 if precision == "float16" else torch.float32).eval(),
            example,
            dynamic_shapes=(dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),),
            output_names=_output_names(model, len(expected[0])),
        )
        proto = onnx.load_from_string(graph)
        for value in (*proto.graph.input, *proto.graph.output):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        for axis, name in zip(proto.graph.input[0].type.tensor_type.shape.dim[2:], ("height", "width"), strict=True):
            axis.dim_param = name
        _spell_out_constants(onnx, proto.graph)
        onnx.helper.set_model_props(proto, {key: json.dumps(value) for key, value in metadata.items()})
        new.write_bytes(proto.SerializeToString())

        options = runtime.SessionOptions()
        options.log_severity_level = 3
        session = runtime.InferenceSession(new.read_bytes(), options, providers=["CPUExecutionProvider"])
        for probe, wanted in zip(probes, expected, strict=True):
            outputs = [torch.from_numpy(output) for output in session.run(None, {"images": probe.numpy()})]
            check_agreement(outputs, wanted, precision, f"At {list(probe.shape)}, the ONNX model", FLAT_OUTPUT_RMS)
        place(new, target, force)
