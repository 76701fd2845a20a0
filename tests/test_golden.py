"""CAT against the outputs of the authors' code."""

import json

import pytest
import timm
import torch
import torch.nn.functional as F

from timm_cat import load_model
from timm_cat.layers import cpu_path, matmul
from timm_cat.models import cat
from timm_cat.weights import official

from .support import GOLDEN, close, golden, set_fused


@pytest.fixture(params=["default", "tiled-mkl", "tiled-onednn", "modules", "unfused"])
def load(request, monkeypatch):
    if request.param.startswith("tiled"):  # Takes the small model down the paths that large ones take.
        monkeypatch.setattr(cpu_path, "_TILE_VALUES", 2000)
        monkeypatch.setattr(cpu_path, "_MIN_TILE_TOKENS", 1)
        monkeypatch.setattr(matmul, "_MIN_ONEDNN_WORK", 1)
        monkeypatch.setattr(matmul, "_LARGE_WEIGHT", 1)
        monkeypatch.setattr(matmul, "_BLOCK_WIDTHS", [4, 2])
        monkeypatch.setattr(
            matmul, "_PREFERS_ONEDNN", "onednn" in request.param and torch.backends.mkldnn.is_available()
        )
    if request.param == "modules":  # As on a GPU, or under a tracer.
        monkeypatch.setattr(cat, "runs_eagerly_on_cpu", lambda x: False)
    return lambda **args: set_fused(load_model(GOLDEN, **args), request.param != "unfused")


@pytest.mark.parametrize(("name", "count"), [("cat_tiny", 16870996), ("cat_small", 37294258), ("cat_base", 51531922)])
def test_parameters_are_the_authors(name, count):
    model = timm.create_model(name)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    shapes = json.loads(GOLDEN.with_name("official_shapes.json").read_text())[name]
    model.load_state_dict({key: torch.ones(1).expand(shape) for key, shape in shapes.items()})
    assert all((parameter == 1).all() for parameter in model.parameters())


@torch.no_grad()
def test_logits(load):
    close(load()(golden()["classify/input"]), golden()["classify/logits"])


@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients(load, checkpointing):
    model = load()
    model.set_grad_checkpointing(checkpointing)
    logits = model(golden()["classify/input"])
    close(logits, golden()["classify/logits"])
    F.cross_entropy(logits, torch.tensor([3, 7])).backward()
    expected = {name.removeprefix("classify/grad/"): t for name, t in golden().items() if "/grad/" in name}
    assert len(expected) == 12
    for name, gradient in expected.items():
        actual = model.get_parameter(official._rename(name, 4)).grad
        # Relative for small gradients, down to rounding noise: LayerNorm makes that of CPSA's output bias zero.
        close(actual, gradient, 1e-4 * gradient.abs().max().clamp(1e-3, 1).item())


@pytest.mark.parametrize("size", ["40x24", "97x130"])
@torch.no_grad()
def test_stage_outputs(load, size):
    images, expected = golden()[f"dense_{size}/input"], [golden()[f"dense_{size}/stage{i}"] for i in range(4)]
    close(load(features_only=True)(images), expected)
    close(load().forward_intermediates(images, intermediates_only=True), expected)
