"""What would fail on a GPU, checked without one."""

import pytest
import timm
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.counting import as_on_cuda, count_work
from timm_cat import CPSA, optimize
from timm_cat.engines import accelerator
from timm_cat.engines import optimize as optimize_module
from timm_cat.engines.agreement import largest_error
from timm_cat.layers.windows import resize_cpsa
from timm_cat.models.cat import Block
from timm_cat.shortcuts import cuda
from timm_cat.weights import timm_vit
from timm_cat.weights.checkpoint import Checkpoint

from .support import close, mini, plain, tf32


def on_fake_cuda(model, shape):
    weights = {name: torch.empty(tensor.shape, device="cuda") for name, tensor in model.named_parameters()}
    return torch.func.functional_call(model, weights, torch.empty(shape, device="cuda"))


def attention_calls(model, shape, monkeypatch):
    """The queries, keys, values and bias that reach fused attention, on fake CUDA tensors."""
    calls = []

    def attention(q, k, v, attn_mask=None, **options):
        calls.append((q, k, v, attn_mask, torch.backends.cuda.cudnn_sdp_enabled()))
        return torch.empty_like(q)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        on_fake_cuda(model, shape)
    return calls


def test_fused_attention_gets_shapes_that_its_kernels_take(monkeypatch):
    calls = attention_calls(mini(), (1100, 3, 224, 224), monkeypatch)
    assert max(len(q) for q, *_ in calls) == 65535
    for *tensors, bias, may_use_cudnn in calls:
        assert all(t.shape[-1] % 8 == 0 and t.stride(-1) == 1 for t in tensors) and not may_use_cudnn
        assert bias is not None and all(stride % 8 == 0 for stride in bias.stride()[:-1])  # So none is CPSA's.
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_cpsa_is_fused_only_over_many_windows_and_pads_its_tokens_once(monkeypatch):
    ((_, k, v, *_),) = [call for call in attention_calls(mini(), (1, 3, 448, 448), monkeypatch) if call[3] is None]
    assert k is v and k.shape == (1, 8, 256, 56)
    assert not attention_calls(CPSA(), (128, 14, 14, 384), monkeypatch)


def test_a_split_batch_gives_the_same_values(monkeypatch):
    monkeypatch.setattr(cuda, "MAX_BATCH", 4)
    q, k, v = inputs = torch.randn(3, 11, 2, 49, 5, requires_grad=True)
    bias = torch.randn(1, 2, 49, 49)
    outputs = cuda.Cuda(q).attend(q, k, v, bias, 0.2), (0.2 * q @ k.mT + bias).softmax(-1) @ v
    close(*outputs, 1e-5)
    close(*(torch.autograd.grad(output.square().sum(), inputs, retain_graph=True) for output in outputs))


@pytest.mark.parametrize("kind", ["cat", "vit"])
def test_a_step_reads_no_value_back_from_the_device(kind):
    """A fake tensor has no values, so any synchronising call on one raises."""
    model = mini(kind, drop_path_rate=0.5).train()
    with as_on_cuda():
        loss = model(torch.empty(300, 3, 64, 50)).sum()
        assert len(torch.autograd.grad(loss, list(model.parameters()))) == len(model.state_dict())


def test_counting():
    with as_on_cuda():
        x, row = torch.empty(100, 8), torch.empty(8)
        work = count_work(lambda: (x + row.expand(100, 8)).T @ x)
    assert (work.launches, work.bytes, work.flops) == (2, 4 * (800 + 8 + 800 + 800 + 800 + 64), 2 * 8 * 100 * 8)


def test_the_route_moves_fewer_bytes_than_the_plain_modules():
    model = mini(embed_dim=32).bfloat16()
    with as_on_cuda(), torch.no_grad():
        images = torch.empty(128, 3, 224, 224, dtype=torch.bfloat16)
        ours = count_work(lambda: model(images))
        with plain():
            assert ours.bytes < 0.8 * count_work(lambda: model(images)).bytes


@pytest.mark.parametrize(("fault", "passes"), [(1.0, True), (1.02, False)])
def test_optimize_checks_rightly_under_tf32(fault, passes, monkeypatch):
    model, images = mini(), torch.randn(2, 3, 40, 40)
    exact = model(images).detach()
    monkeypatch.setattr(optimize_module, "engine_at_size", lambda *args: lambda x: fault * exact)
    with tf32():
        assert largest_error(model(images), exact, "float32") > 1e-4
        if passes:
            optimize(model, images)
        else:
            with pytest.raises(RuntimeError, match="disagrees"):
                optimize(model, images)
        assert torch.backends.cuda.matmul.allow_tf32


@pytest.mark.parametrize("gains", [(), ("ipsa",), ("cpsa",), ("ipsa", "cpsa")])
def test_optimize_takes_only_the_kernels_that_are_faster_and_needs_no_compiler(gains, monkeypatch, caplog):
    def kinds_in_use(model):
        return {type(m.attn).__name__.lower() for m in model.modules() if isinstance(m, Block) and m.use_kernels}

    def no_compiler(model):
        raise RuntimeError("Cannot find a working triton installation")

    monkeypatch.setattr(accelerator, "seconds", lambda m, _: 5 + sum(-1 if k in gains else 1 for k in kinds_in_use(m)))
    monkeypatch.setattr(torch, "compile", no_compiler)
    model = mini(use_kernels=True)
    assert accelerator.fastest(model, []) is model and kinds_in_use(model) == set(gains)
    assert "eagerly" in caplog.text


class OnMps(torch.Tensor):
    """Values on a device that has no float64. Only a copy to the CPU leaves it."""

    def __new__(cls, inner):
        tensor = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device="meta")
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        leaves = operator is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu")
        kwargs = {name: value for name, value in (kwargs or {}).items() if name != "device"}
        result = operator(*tree_map_only(cls, lambda t: t.inner, args), **kwargs)
        assert leaves or result.dtype != torch.float64, "MPS has no float64"
        return result if leaves else cls(result)


class NoFloat64OffTheCpu(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        assert all(t.is_cpu for t in tensors) or all(t.dtype != torch.float64 for t in tensors), operator
        return result


def test_checks_and_conversions_leave_the_device_before_float64():
    x = torch.randn(2, 5)
    assert largest_error(OnMps(x), OnMps(x), "int8") == 0
    state = timm.models.VisionTransformer(32, 4, embed_dim=16, depth=1, num_heads=2).state_dict()
    converted = timm_vit.convert(Checkpoint({name: OnMps(t) for name, t in state.items()}, ""), {})
    resized = resize_cpsa({name: OnMps(t) for name, t in CPSA(2).state_dict().items()}, (2, 2), (3, 3))
    assert {tensor.dtype for tensor in (converted | resized).values()} == {torch.float32}


@pytest.mark.parametrize("kind", ["cat", "vit", "sincos"])
def test_a_model_brings_no_float64_to_its_device(kind):
    model = mini(kind)
    with FakeTensorMode(allow_non_fake_inputs=True), NoFloat64OffTheCpu(), torch.no_grad():
        assert on_fake_cuda(model, (1, 3, 50, 70)).is_cuda
