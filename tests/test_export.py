import json
import sys

import onnx
import onnxruntime.quantization
import pytest
import torch

from timm_cat import export_onnx, load_model
from timm_cat.engines import export
from timm_cat.engines.extras import require_openvino

from .support import GOLDEN, ROOT, agree, close, golden, mini, python

SHAPES = [(batch, 3, *size) for batch in (1, 3) for size in ((224, 224), (97, 130), (512, 384), (1, 1))]


def runner(path):
    session = onnxruntime.InferenceSession(path)
    return lambda images: [torch.from_numpy(output) for output in session.run(None, {"images": images.numpy()})]


@torch.no_grad()
def test_one_file_serves_every_size(cli, tmp_path):
    path = tmp_path / "cat.onnx"
    assert cli("export", GOLDEN, path)[0] == 0
    onnx.checker.check_model(path, full_check=True)
    run, model = runner(path), load_model(GOLDEN)
    close(run(golden()["classify/input"])[0], golden()["classify/logits"])
    for images in map(torch.randn, SHAPES):
        close(run(images)[0], model(images))
    onnxruntime.quantization.quant_pre_process(path, tmp_path / "prepared.onnx")
    close(runner(tmp_path / "prepared.onnx")(images)[0], model(images))
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}
    assert metadata["preprocessing"]["crop_pct"] == 0.875 and len(metadata["labels"]) == 10
    assert (metadata["scores"], metadata["input_img_mode"]) == ("softmax", "auto")
    assert str(ROOT).encode() not in path.read_bytes()
    assert "--force" in cli("export", GOLDEN, path)[2]


@pytest.mark.parametrize(
    ("kind", "precision", "args"),
    [
        ("vit", "float32", {"patch_size": 16, "input_img_mode": "RGB"}),
        ("sincos", "float16", {"patch_size": (16, 8), "patch_norm": True, "global_pool": "avg"}),
        ("vit", "int8", {"patch_size": 16}),
        ("cat", "float32", {"features_only": True, "stage_norms": True}),
        ("cat", "float16", {"depths": (1,), "num_heads": 2}),
        ("cat", "int8", {"depths": (1,), "num_heads": 2}),
    ],
)
@torch.no_grad()
def test_families_and_precisions(kind, precision, args, tmp_path):
    model = mini(kind, **args)
    export_onnx(model, tmp_path / "m.onnx", precision)
    stored = {
        onnx.helper.tensor_dtype_to_np_dtype(t.data_type).name for t in onnx.load(tmp_path / "m.onnx").graph.initializer
    }
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert precision in stored and metadata["input_img_mode"] == args.get("input_img_mode", "auto")
    run = runner(tmp_path / "m.onnx")
    for images in map(torch.randn, SHAPES[1:6]):
        agree(run(images), model(images), precision)
    if precision == "float32":
        engine = (
            require_openvino().Core().compile_model(tmp_path / "m.onnx", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        )
        agree([torch.from_numpy(out) for out in engine(images.numpy()).to_tuple()], model(images), precision)


def test_a_file_that_disagrees_is_not_written(tmp_path, monkeypatch):
    def of_other_weights(model, *args, trace=export.to_onnx, **options):
        model.model.head.bias += 1
        return trace(model, *args, **options)

    monkeypatch.setattr(export, "to_onnx", of_other_weights)
    with pytest.raises(RuntimeError, match="disagrees"):
        export_onnx(mini("vit", depth=1), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named_before_any_work(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    status, _, err = cli("export", tmp_path / "not even read.pth", tmp_path / "m.onnx")
    assert status == 1 and "pip install onnxscript" in err


def test_onnx_runtime_is_imported_without_its_telemetry():
    script = """
import importlib, os, sys
del os.environ["ORT_DISABLE_TELEMETRY"]
sys.modules["onnxruntime"] = None  # So that a failure here sends nothing.
import timm_cat.cli, timm_cat.engines.extras as extras
importlib.import_module = lambda name: print(os.environ.get("ORT_DISABLE_TELEMETRY"))
extras.require("onnxruntime", "onnx")
"""
    assert python("-c", script).stdout.split() == ["1"]
