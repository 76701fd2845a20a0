"""The peers, with dense random weights, and our models holding the same weights."""

import importlib.util
import logging
import sys
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import timm
import torch
from torch import Tensor, nn

from timm_cat.engines.extras import require, require_openvino
from timm_cat.models import cat, vit

SWIN = "timm's Swin-T"


def _import(path: Path) -> Any:
    """Their dense backbone imports mmdet only to register itself."""
    framework = mock.MagicMock()
    framework.BACKBONES.register_module.return_value = lambda cls: cls
    absent = ("mmcv", "mmcv.runner", "mmcv_custom", "mmdet", "mmdet.utils", "mmdet.models", "mmdet.models.builder")
    spec: Any = importlib.util.spec_from_file_location("authors_cat", path)
    module = importlib.util.module_from_spec(spec)
    sys.modules.update(dict.fromkeys(absent, framework), authors_cat=module)
    warnings.filterwarnings(
        "ignore", module="authors_cat|torch.functional|timm.models.layers|torch.utils.checkpoint|torch._dynamo"
    )
    spec.loader.exec_module(module)
    for name in absent:
        del sys.modules[name]
    return module


def dense_random(model: nn.Module) -> nn.Module:
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.01)
    return model.eval()


def authors_classifier(checkout: Path, name: str, checkpointing: bool = False, **args: Any) -> nn.Module:
    """As published it always recomputes its activations. Without that it is faster, in inference too."""
    module = _import(checkout / "src/cat.py")
    if not checkpointing:
        module.checkpoint = types.SimpleNamespace(checkpoint=lambda block, x: block(x))
    torch.manual_seed(0)
    return dense_random(module.CAT(ape=True, **cat.ARCHITECTURES[name] | args))


def authors_backbone(checkout: Path, name: str, **args: Any) -> nn.Module:
    module = _import(checkout / "detection/cat.py")
    module.PatchProjection = module.PatchMerging  # The former crashes on an odd-sized map.
    torch.manual_seed(0)
    backbone = module.CAT(ape=True, **cat.ARCHITECTURES[name] | args)
    dense_random(backbone)  # Their `eval` returns None.
    return backbone


def our_cat(peer: nn.Module, name: str, **args: Any) -> nn.Module:
    if hasattr(peer, "norm0"):
        args |= {"features_only": True, "stage_norms": True}
    overlay = {"state_dict": peer.state_dict()}
    return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **args).eval()


def swin(**args: Any) -> nn.Module:
    """What people would pick in place of CAT. It has three quarters of cat_small's multiply-adds."""
    return timm.create_model("swin_tiny_patch4_window7_224", **args).eval()


def vit_peers(name: str) -> tuple[nn.Module, nn.Module, nn.Module]:
    """vit-pytorch's ViT, timm's of the same size, and ours with the former's weights."""
    args = {key: value for key, value in vit.ARCHITECTURES[name].items() if key != "pos_embed"}
    dim, heads = args["embed_dim"], args["num_heads"]
    sizes = {"image_size": args["img_size"], "patch_size": args["patch_size"], "num_classes": 1000}
    peer = dense_random(require("vit_pytorch", "bench").ViT(dim=dim, depth=12, heads=heads, mlp_dim=4 * dim, **sizes))
    ours = timm.create_model(name, patch_norm=True).eval()
    ours.load_state_dict(peer.state_dict())
    return peer, timm.models.VisionTransformer(**args).eval(), ours


def engines(model: nn.Module, images: Tensor, folder: Path) -> dict[str, Callable[[], Any]]:
    """The model through ONNX Runtime and OpenVINO, each with the settings that were fastest for it."""
    openvino, runtime = require_openvino(), require("onnxruntime", "bench")
    floats, ints, pixels = folder / "float.onnx", folder / "int8.onnx", images.numpy()
    logging.disable(logging.WARNING)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (images,), floats, input_names=["x"], opset_version=20, dynamo=False)
    quantization = require("onnxruntime.quantization", "bench")
    quantization.quantize_dynamic(floats, ints, op_types_to_quantize=["MatMul"], per_channel=True)
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Or its idle threads slow the others.
    float_session, int_session = (runtime.InferenceSession(path, options) for path in (floats, ints))

    core = openvino.Core()
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    with mock.patch.dict("os.environ", NNCF_CI="1"):  # Turns its telemetry off.
        nncf = require("nncf", "bench")
        static = nncf.quantize(core.read_model(floats), nncf.Dataset([pixels]), model_type=nncf.ModelType.TRANSFORMER)
    logging.disable(logging.NOTSET)
    float_model, int_model = (core.compile_model(graph, "CPU", config) for graph in (floats, static))
    return {
        "ONNX Runtime": lambda: float_session.run(None, {"x": pixels}),
        "OpenVINO": lambda: [float_model(pixels)[0]],
        "ONNX Runtime int8": lambda: int_session.run(None, {"x": pixels}),
        "OpenVINO NNCF int8": lambda: [int_model(pixels)[0]],
    }
