"""The way from a block to the route for its device."""

from typing import Any

from timm.layers import Attention, Mlp
from torch import Tensor

from ..layers import CPSA, IPSA
from . import guard, private
from .algebra import Algebra
from .cpu import Cpu
from .cuda import Cuda

CAT_CHILDREN: dict[str, Any] = {
    **{"norm1": guard.NORM, "attn": (IPSA, CPSA), "drop_path1": guard.DROP_PATH},
    **{"norm2": guard.NORM, "mlp": (Mlp,), "drop_path2": guard.DROP_PATH},
}
VIT_CHILDREN: dict[str, Any] = CAT_CHILDREN | {"attn": (Attention,), "ls1": guard.IDENTITY, "ls2": guard.IDENTITY}


def _route(block: Any, x: Tensor) -> Algebra | None:
    is_eager_cpu = x.is_cpu and private.is_concrete(x)
    if x.dim() == 3 and is_eager_cpu and guard.has_known_children(block, VIT_CHILDREN):
        return Cpu(x)  # Elsewhere there is nothing to save on timm's own block.
    if x.dim() != 4 or not guard.has_known_children(block, CAT_CHILDREN):
        return None
    if block.use_kernels:
        from .triton import Kernels, covers  # Registers custom operators, which only their users should depend on.

        if covers(block.attn, x):
            return Kernels(x)
    if x.is_cuda:
        return Cuda(x)
    return Cpu(x) if is_eager_cpu else Algebra(x)


def run_block(block: Any, x: Tensor) -> Tensor | None:
    """What the `forward` of a CAT's or a ViT's block computes."""
    route = _route(block, x) if guard.is_known_input(x) else None
    return None if route is None else route.block(block, x)
