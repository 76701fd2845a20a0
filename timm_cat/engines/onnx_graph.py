"""Tracing a model into an ONNX graph, for `optimize` and for `export`."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..weights.preprocessing import whole_model
from .extras import require


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    loggers = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir"))}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            for logger in loggers:
                logger.setLevel(logging.ERROR)
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Attention in the form that engines fuse. The exporter's own reshapes the keys and scales both operands."""
    op = require("onnxscript", "onnx").opset18
    scores = op.MatMul(query, op.Transpose(key, perm=[0, 1, 3, 2]))
    scores = op.Mul(scores, op.CastLike(op.Constant(value_float=scale or query.shape[-1] ** -0.5), scores))
    return op.MatMul(op.Softmax(scores if attn_mask is None else op.Add(scores, attn_mask), axis=-1), value)


def _slice(x: Any, dim: int = 0, start: Any = None, end: Any = None, step: Any = None) -> Any:
    """A crop to a free length as negative padding. From a Slice, ONNX Runtime's tools infer the wrong shape."""
    op, dim = require("onnxscript", "onnx").opset18, dim % len(x.shape)

    def as_vector(value: Any) -> Any:
        return op.Constant(value_ints=[value]) if isinstance(value, int) else op.Reshape(value, as_vector(1))

    if isinstance(end, int | None) or start not in (None, 0) or step not in (None, 1):
        bounds = 0 if start is None else start, sys.maxsize if end is None else end, dim, step or 1
        return op.Slice(x, *map(as_vector, bounds))
    pads = [as_vector(0)] * (2 * len(x.shape))
    pads[len(x.shape) + dim] = op.Sub(as_vector(end), op.Shape(x, start=dim, end=dim + 1))
    return op.Pad(x, op.Concat(*pads, axis=0))


def free_size_example(model: Any, batch: int) -> Tensor:
    """Tracing fixes any length that is 1, so every stage must see several windows each way."""
    inner = whole_model(model)
    reach = max(inner.patch_embed.patch_size)
    for index, stage in enumerate(getattr(inner, "stages", ())):
        reach = max(reach, inner.feature_info[index]["reduction"] * max(stage.blocks[0].cpsa.attn.window_size))
    return torch.zeros(batch, inner.in_chans, 2 * reach + 3, 3 * reach + 5)


def to_onnx(model: nn.Module, example: Tensor, **options: Any) -> bytes:
    optimizer = require("onnxscript.optimizer", "onnx")
    if sum(tensor.nbytes for tensor in model.state_dict().values()) > 2e9:
        raise ValueError("The model's weights are over the 2 GB that one ONNX file can hold")
    options["custom_translation_table"] = {
        torch.ops.aten.scaled_dot_product_attention.default: _attention,
        torch.ops.aten.slice.Tensor: _slice,
    }
    with _quiet_exporter(), torch.no_grad():
        program: Any = torch.onnx.export(
            model, (example,), input_names=["images"], dynamo=True, optimize=False, verbose=False, **options
        )
        # The exporter's own optimizer adds pattern rewrites that are slow, and that every engine does anyway.
        optimizer.fold_constants(program.model, onnx_shape_inference=True)
        optimizer.remove_unused_nodes(program.model)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    return program.model_proto.SerializeToString()
