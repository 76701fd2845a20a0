"""The work that a step asks of a device, counted from its operators, so it needs no such device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from timm_cat.shortcuts import blocks
from timm_cat.shortcuts.cuda import Cuda

_LAUNCH_NOTHING = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided", "_unsafe_view")
_READ_ONLY_SHAPES = ("new_ones", "new_zeros", "zeros_like", "ones_like", "fill_", "zero_", "bernoulli_")


@dataclass
class Work:
    launches: int = 0  # One for each operator that is not a view.
    bytes: int = 0  # Each operator's inputs and outputs, once each.
    flops: int = 0  # In matrix products.


def _bytes(values: Any) -> int:
    """A broadcast axis is read once."""
    tensors = [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
    sizes = (torch.Size(size for size, stride in zip(t.shape, t.stride(), strict=True) if stride) for t in tensors)
    return sum(size.numel() * tensor.element_size() for size, tensor in zip(sizes, tensors, strict=True))


class _Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.work = Work()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if not operator.is_view and name not in _LAUNCH_NOTHING and _bytes(result):
            read = () if name in _READ_ONLY_SHAPES else args[1:] if name == "copy_" else args
            self.work.launches += 1
            self.work.bytes += _bytes(read) + _bytes(result)
        if operator.overloadpacket in flop_registry:
            self.work.flops += flop_registry[operator.overloadpacket](*args, **kwargs or {}, out_val=result)
        return result


def count_work(run: Callable[[], Any]) -> Work:
    with _Counter() as counter:
        run()
    return counter.work


def _efficient_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, dropout_p: float = 0, **rest: Any
) -> Any:
    bias = None if attn_mask is None else attn_mask.expand(*q.shape[:3], k.shape[2])
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(q, k, v, bias, q.requires_grad, dropout_p, scale=rest.get("scale"))[0]


class _CudaAutocast(TorchFunctionMode):
    """Unlike the CPU's, CUDA's autocast runs these in float32."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("layer_norm", "softmax") and torch.is_autocast_enabled("cpu"):
            args = (args[0].float(), *args[1:])
        return function(*args, **kwargs or {})


@contextmanager
def as_on_cuda() -> Iterator[None]:
    """Fake tensors, which have shapes and no values, on the route that CUDA takes.

    They say "cpu", as autograd asks a real driver about any that say "cuda". So the attention kernel is named too.
    """
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        _CudaAutocast(),
        mock.patch.object(blocks, "Algebra", Cuda),
        mock.patch("torch.nn.functional.scaled_dot_product_attention", _efficient_attention),
    ):
        yield
