"""CAT against the outputs of the authors' code."""

import json

import pytest
import timm
import torch
import torch.nn.functional as F

from timm_cat import load_model
from timm_cat.weights import official

from .support import GOLDEN, close, golden


@pytest.fixture
def load(route):
    return lambda **args: load_model(GOLDEN, **args)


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
