"""The models on a GPU, with stock PyTorch. tests/test_cuda_route.py has what can be checked without one."""

import copy

import pytest
import torch

from timm_cat import load_model, optimize

from ..support import GOLDEN, close, golden, gradients, mini, relative_error, tf32
from . import DEVICE, needs_gpu

pytestmark = needs_gpu


def test_golden_logits():
    close(load_model(GOLDEN).to(DEVICE)(golden()["classify/input"].to(DEVICE)).cpu(), golden()["classify/logits"])


@pytest.mark.parametrize(("kind", "args"), [("cat", {}), ("cat", {"window_size": 1}), ("vit", {}), ("sincos", {})])
def test_gradients_are_the_cpus(kind, args):
    model, images = mini(kind, **args), torch.randn(3, 3, 70, 45)
    actual = gradients(copy.deepcopy(model).to(DEVICE), images.to(DEVICE))
    close({name: gradient.cpu() for name, gradient in actual.items()}, gradients(model, images))


@pytest.mark.parametrize("name", ["ipsa1", "cpsa"])
def test_a_batch_past_the_limit_of_fused_attention(name):
    block = mini(embed_dim=32).stages[0].blocks[0].get_submodule(name).to(DEVICE)
    x = torch.randn(66000, 7, 9, 32, device=DEVICE, requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        outputs = block(x)[-2:], block(x[-2:])
    assert relative_error(*outputs) < 0.1
    assert relative_error(*(torch.autograd.grad(out.square().sum(), x)[0][-2:] for out in outputs)) < 0.1


def test_optimize_in_float32_under_tf32():
    model, images = mini().to(DEVICE), torch.randn(4, 3, 70, 45, device=DEVICE)
    expected = model(images)
    with tf32():
        assert relative_error(optimize(model, images)(images), expected) < 0.01


@pytest.mark.parametrize("use_kernels", [False, True])
def test_a_training_step_in_a_cuda_graph(use_kernels):
    model, images = mini(use_kernels=use_kernels).to(DEVICE).train(), torch.randn(4, 3, 70, 45, device=DEVICE)
    expected = gradients(copy.deepcopy(model), 2 * images)
    close(gradients(torch.cuda.make_graphed_callables(model, (images,)), 2 * images), expected)


def test_optimize():
    model, images = mini().to(DEVICE), torch.randn(4, 3, 70, 45, device=DEVICE)
    fast = optimize(model, images, "bfloat16")
    assert relative_error(fast(images[:3, :, :50]), model(images[:3, :, :50])) < 0.1
