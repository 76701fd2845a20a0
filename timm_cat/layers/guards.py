"""When a shortcut that reads a module's weights, and does not call it, cannot be told from the plain path."""

import torch
from einops.layers.torch import Rearrange
from timm.layers import Attention, DropPath, Mlp, RelPosBias
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as torch_module

_STOCK_MODULES: set[type] = {
    *(nn.Linear, nn.LayerNorm, nn.GELU, nn.Dropout, nn.Identity),
    *(Attention, DropPath, Mlp, RelPosBias, Rearrange),
}
# Not quantized or sharded subclasses, nor FX proxies.
_STOCK_TENSORS = (nn.Parameter, Tensor, FakeTensor, type(None))


def register_stock(cls: type) -> None:
    _STOCK_MODULES.add(cls)


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _is_hooked(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def is_unwatched(module: nn.Module) -> bool:
    return not (_is_hooked(module) or _has_global_hooks())


def is_stock(*modules: nn.Module | None) -> bool:
    """Whether nothing in the modules is hooked, wrapped, replaced or dropping out."""
    pending = list(modules)
    while pending:
        module = pending.pop()
        if module is None:
            continue
        kind = type(module)
        if kind not in _STOCK_MODULES or _is_hooked(module):
            return False
        if kind is nn.Dropout and module.training and module.p > 0:  # type: ignore[operator]
            return False
        for parameter in module._parameters.values():
            if type(parameter) not in _STOCK_TENSORS:
                return False
        pending += module._modules.values()
    return not _has_global_hooks()


def runs_eagerly_on_cpu(x: Tensor) -> bool:
    """False under every tracer, transform and dispatch mode: those need to see ordinary operators."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and torch.autograd.forward_ad._current_level < 0
    )
