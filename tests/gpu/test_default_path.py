"""The models on the device, with stock PyTorch."""

import copy

import pytest
import torch

from timm_cat import CPSA, IPSA, load_model, optimize
from timm_cat.engines.agreement import check_agreement

from ..support import GOLDEN, close, dense, golden, gradients, mini
from . import DEVICE, HAS_GPU, needs_gpu


def test_golden_logits():
    close(load_model(GOLDEN).to(DEVICE)(golden()["classify/input"].to(DEVICE)).cpu(), golden()["classify/logits"])


@pytest.mark.parametrize("kind", ["cat", "vit"])
def test_gradients_are_the_cpus(kind):
    model, images = mini(kind), torch.randn(3, 3, 70, 45)
    actual = gradients(copy.deepcopy(model).to(DEVICE), images.to(DEVICE))
    close({name: gradient.cpu() for name, gradient in actual.items()}, gradients(model, images))


@pytest.mark.parametrize("make", [lambda: IPSA(32, 1), CPSA], ids=["ipsa", "cpsa"])
def test_a_batch_past_the_limit_of_fused_attention(make):
    layer = dense(make()).to(DEVICE)
    x = torch.randn(66000 if HAS_GPU else 5, 7, 9, 32, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        outputs = layer(x)[-2:], layer(x[-2:])
    check_agreement(*outputs, "bfloat16", "The large batch")
    check_agreement(
        *(torch.autograd.grad(out.float().square().sum(), x)[0][-2:] for out in outputs), "bfloat16", "Its gradient"
    )


@pytest.mark.parametrize("kind", ["cat", "vit"])
def test_no_value_is_read_back_from_the_device(kind):
    """A meta tensor has no values, so any synchronising call on one raises."""
    model = mini(kind, drop_path_rate=0.5).to("meta").train()
    assert all(g is not None for g in gradients(model, torch.empty(300, 3, 64, 50, device="meta")).values())


def test_the_cuda_branch_gives_attention_shapes_that_its_fast_kernels_take(monkeypatch):
    calls = []

    def attention(q, k, v, bias, dropout, scale):
        calls.append(len(q))
        assert len(q) <= 65535 and all(t.shape[-1] % 8 == 0 and t.stride(-1) == 1 for t in (q, k, v))
        assert bias is None or all(stride % 8 == 0 for stride in bias.stride()[:-1])
        return torch.empty_like(q)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: True))
    mini().to("meta")(torch.empty(1100, 3, 224, 224, device="meta"))
    assert max(calls) == 65535


@needs_gpu
@pytest.mark.parametrize("use_kernels", [False, True])
def test_a_training_step_in_a_cuda_graph(use_kernels):
    model, images = mini(use_kernels=use_kernels).to(DEVICE).train(), torch.randn(4, 3, 70, 45, device=DEVICE)
    expected = gradients(copy.deepcopy(model), 2 * images)
    close(gradients(torch.cuda.make_graphed_callables(model, (images,)), 2 * images), expected)


@needs_gpu
def test_optimize():
    model, images = mini().to(DEVICE), torch.randn(4, 3, 70, 45, device=DEVICE)
    fast = optimize(model, images, "bfloat16")
    check_agreement(fast(images[:3, :, :50]), model(images[:3, :, :50]), "bfloat16", "Another size")
