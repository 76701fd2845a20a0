"""`optimize`'s rewrites and its choice of precisions, in PyTorch, against the model as it was."""

import copy
import random

import pytest
import torch

from timm_cat.engines import quantize
from timm_cat.engines.convolution import convolve_
from timm_cat.engines.frozen import FrozenBlock, freeze_
from timm_cat.engines.int8 import PORTABLE, Int8Linear, Scheme, Seen
from timm_cat.engines.onnx_graph import to_onnx
from timm_cat.engines.openvino_engine import OpenVINOEngine
from timm_cat.engines.stand_ins import stand_ins

from .support import close, mini, relative_error


def frozen(model):
    model = copy.deepcopy(model)
    freeze_(model)
    return model


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_rewrites_change_no_output(seed):
    pick = random.Random(seed).choice
    if seed % 2:
        model = mini(window_size=pick([1, 2, 7]), qkv_bias=pick([True, False]), features_only=pick([True, False]))
    else:
        model = mini(pick(["vit", "sincos"]), depth=3, global_pool=pick(["token", "avg"]), dim_head=pick([8, 16]))
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.05)
    rewritten = frozen(model)
    convolved = copy.deepcopy(rewritten)
    convolve_(convolved)
    assert count(rewritten, FrozenBlock) >= 2
    for shape in ((2, 3, 56, 112), (1, 3, 28, 28), (3, 3, 37, 61), (1, 3, 1, 1)):
        images = torch.randn(shape)
        close(rewritten(images), model(images), 2e-4)
        close(convolved(images), model(images), 2e-4)


@pytest.mark.parametrize("name", ["blocks", "blocks.0", "blocks.0.cpsa", "blocks.0.ipsa1.attn.qkv"])
@torch.no_grad()
def test_a_hook_survives_the_rewrites(name):
    model, images = mini(), torch.randn(1, 3, 28, 28)
    model.stages[0].get_submodule(name).register_forward_hook(lambda _, inputs, output: output.flip(1) + 1)
    close(frozen(model)(images), model(images))


@pytest.mark.parametrize(("fixed", "after_gelu", "convolved"), [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 1), (1, 0, 1)])
@torch.no_grad()
def test_the_engine_rounds_as_the_measurement_does(fixed, after_gelu, convolved):
    layer, x = torch.nn.Linear(64, 32), 3 * torch.randn(1, 50, 64)
    x = torch.nn.functional.gelu(x) if after_gelu else x
    seen = Seen(x[0, :9].amin(0), x[0, :9].amax(0), x[0, :9].mean(0))  # So that a fixed scale clips.
    rounded = Int8Linear(layer, seen, after_gelu, Scheme(True, convolved), fixed).eval()
    (exported,) = OpenVINOEngine(to_onnx(rounded, x), "float32")(x)
    assert relative_error(exported, rounded(x)) < 0.2 * relative_error(layer(x), rounded(x))


@pytest.mark.parametrize("calibration", [0, 16])
@pytest.mark.parametrize("kind", ["cat", "vit"])
@torch.no_grad()
def test_a_smaller_budget_buys_a_smaller_error(kind, calibration, monkeypatch):
    model, photos = frozen(mini(kind)), torch.cat(stand_ins(3, 28, 28)).flip(3)
    calibrated = [image.roll(shift, 2) for shift in range(4) for image in stand_ins(3, 28, 28)][:calibration]

    def quantized(budget):
        monkeypatch.setattr(quantize, "ERROR_BUDGET", budget)
        rounded, state = copy.deepcopy(model), torch.get_rng_state()
        quantize.quantize_(rounded, PORTABLE._replace(scaling_cost=1), (3, 28, 28), calibrated)
        assert torch.equal(state, torch.get_rng_state())
        return rounded, relative_error(rounded(photos), model(photos))

    loose, error = quantized(1)
    assert 0 < error < 0.1
    assert {layer.fixed for layer in loose.modules() if isinstance(layer, Int8Linear)} == {bool(calibration)}
    tight, smaller = quantized(error / 4)
    assert smaller < 0.6 * error and count(tight, Int8Linear) < count(loose, Int8Linear)


@torch.no_grad()
def test_a_layer_that_rounding_would_ruin_stays_in_floating_point():
    """Two large, equal inputs cancel. Rounded, their weights drown all the others."""
    model = frozen(mini("vit", depth=3))
    mlp = model.blocks[1].mlp
    mlp.fc1.weight[1], mlp.fc1.bias[:2] = mlp.fc1.weight[0].mul_(300), 0
    mlp.fc2.weight[:, 0], mlp.fc2.weight[:, 1] = 300, -300
    quantize.quantize_(model, PORTABLE, (3, 28, 28), [])
    assert type(mlp.fc2) is torch.nn.Linear and type(model.blocks[0].mlp.fc2) is Int8Linear
