"""Everything that the shortcuts need of torch and that has no public API.

If a torch lacks any of it, `AVAILABLE` is false and the models run as plain modules.
"""

import logging
from typing import Any

import torch
from torch import Tensor, nn


def children(module: nn.Module) -> dict[str, Any]:
    """Several times faster than `named_children`, which shows at batch 1."""
    return module._modules


def is_ordinary(tensor: Any) -> bool:
    """Not a quantized or sharded subclass, nor an FX proxy."""
    return type(tensor) in (Tensor, nn.Parameter, torch._subclasses.FakeTensor)


def is_untouched(module: nn.Module) -> bool:
    """Whether calling the module runs its `forward` and nothing else, on ordinary weights."""
    if module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks:
        return False
    for parameter in module._parameters.values():
        if parameter is not None and not is_ordinary(parameter):
            return False
    return True


def is_observed() -> bool:
    """Whether a global hook, torch.func or forward-mode differentiation is at work."""
    hooks = torch.nn.modules.module
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def is_concrete(x: Tensor) -> bool:
    """Whether operators on `x` just run: no compiler, dispatch mode or vectorised backward pass sees them."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._functorch.is_legacy_batchedtensor(x)
    )


def has_onednn_linear() -> bool:
    return torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: bool) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "gelu" if gelu else "none", [], "none")


def _is_available() -> bool:
    module, x = nn.Identity(), torch.empty(0, device="cpu")
    try:
        children(module), is_ordinary(x), is_untouched(module), is_observed(), is_concrete(x)
    except (AttributeError, TypeError) as error:
        logging.getLogger("timm_cat").warning("With this torch, timm-cat's models run without shortcuts: %s", error)
        return False
    return True


AVAILABLE = _is_available()
