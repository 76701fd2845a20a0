"""What the shortcuts know: these classes, with these methods, attributes and children, and nothing else.

A shortcut reads a module's weights without calling it, so it must not run on one that would compute anything else.
"""

from typing import Any, NamedTuple

import torch
from timm.layers import Attention, DropPath, Mlp
from torch import Tensor, nn

from ..layers import CPSA, IPSA
from ..layers.tracing import Rearrange
from . import private


class _Known(NamedTuple):
    methods: dict[str, Any]
    attributes: frozenset[str]
    children: dict[str, tuple[type, ...]]


_CAN_LIST_WHILE_COMPILING = torch.__version__ >= "2.14"  # A module's attributes. In 2.11 that breaks the graph.
_KNOWN: dict[type, _Known] = {}
_MODULE_ATTRIBUTES = frozenset(vars(nn.Identity()))


def shipped(cls: type, name: str) -> Any:
    """The method as its class defines it, or None where a patch came before this import."""
    owner = next(base for base in cls.__mro__ if name in vars(base))
    method = vars(owner)[name]
    return method if getattr(method, "__globals__", {}).get("__name__") == owner.__module__ else None


def know(cls: type, attributes: str = "", methods: str = "forward", **children: tuple[type, ...]) -> None:
    functions = {name: shipped(cls, name) for name in methods.split()}
    _KNOWN[cls] = _Known(functions, _MODULE_ATTRIBUTES | set(attributes.split()), children)


LINEAR, NORM, IDENTITY = (nn.Linear,), (nn.LayerNorm,), (nn.Identity,)
DROPOUT, DROP_PATH = (nn.Dropout, nn.Identity), (DropPath, nn.Identity)
_PROJECTIONS: dict[str, Any] = {"qkv": LINEAR, "attn_drop": DROPOUT, "proj": LINEAR, "proj_drop": DROPOUT}
_GROUPED: dict[str, Any] = {"group": (Rearrange,), "ungroup": (Rearrange,), **_PROJECTIONS}

know(nn.Identity)
know(nn.Linear, "in_features out_features")
know(nn.LayerNorm, "normalized_shape eps elementwise_affine")
know(nn.GELU, "approximate")
know(nn.Dropout, "p inplace")
know(DropPath, "drop_prob scale_by_keep")
know(Rearrange, "pattern axes_lengths _multirecipe _axes_lengths")
know(Mlp, fc1=LINEAR, act=(nn.GELU,), drop1=DROPOUT, norm=IDENTITY, fc2=LINEAR, drop2=DROPOUT)
know(
    Attention,
    "num_heads head_dim attn_dim scale fused_attn gate",
    q_norm=IDENTITY,
    k_norm=IDENTITY,
    norm=IDENTITY,
    **_PROJECTIONS,
)
know(CPSA, "window_size num_heads scale fused_attn", "forward attend", **_GROUPED)
# `rel_pos` may be anything, as the shortcuts call it just as IPSA does.
know(IPSA, "window_size num_heads scale fused_attn dim", "forward attend", rel_pos=(), **_GROUPED)


def _regroups(layer: Any, group: str, ungroup: str, **lengths: int) -> bool:
    window = {"p": layer.window_size[0], "q": layer.window_size[1]}
    first, second = layer.group, layer.ungroup
    patterns_hold = first.pattern == group and second.pattern == ungroup
    return patterns_hold and first.axes_lengths == window | lengths and second.axes_lengths == window


def _has_known_settings(module: Any, parent: nn.Module) -> bool:
    kind = type(module)
    if kind is nn.Dropout:
        return not (module.p and (module.training or parent.training))  # timm's attention goes by its own mode.
    if kind is nn.LayerNorm:
        return len(module.normalized_shape) == 1
    if kind is nn.GELU:
        return module.approximate == "none"
    if kind is Attention:
        return module.fused_attn and getattr(module, "gate", None) is None
    if kind is CPSA:
        return module.fused_attn and _regroups(
            module, "b (h p) (w q) c -> b h w c (p q)", "b h w c (p q) -> b (h p) (w q) c"
        )
    if kind is IPSA:
        return module.fused_attn and _regroups(
            module,
            "b (h p) (w q) (qkv head d) -> qkv b h w head (p q) d",
            "b h w head (p q) d -> b (h p) (w q) (head d)",
            qkv=3,
            head=module.num_heads,
        )
    return True


def has_known_children(module: nn.Module, known: dict[str, tuple[type, ...]]) -> bool:
    children = private.children(module)
    if len(children) != len(known):
        return False
    for name, kinds in known.items():
        if name not in children or (kinds and not is_known(children[name], kinds, module)):
            return False
    return True


def is_known(module: Any, kinds: tuple[type, ...], parent: nn.Module) -> bool:
    kind = type(module)
    if kind not in kinds or not private.is_untouched(module):
        return False
    methods, attributes, children = _KNOWN[kind]
    for name, method in methods.items():
        if getattr(kind, name) is not method or name in module.__dict__:
            return False
    if _CAN_LIST_WHILE_COMPILING or not torch.compiler.is_compiling():
        for name in vars(module).keys() - attributes:
            if not name.startswith("_"):  # Libraries leave notes, such as transformers' `_is_hf_initialized`.
                return False
    return has_known_children(module, children) and _has_known_settings(module, parent)


def is_plain(module: nn.Module, kind: type) -> bool:
    """Exactly that class, with no hook and no `forward` of its own. Its children may be anything."""
    return type(module) is kind and private.is_untouched(module) and "forward" not in module.__dict__


def is_known_input(x: Tensor) -> bool:
    return (
        private.AVAILABLE
        and private.is_ordinary(x)
        and x.device.type in ("cpu", "cuda")
        and not torch.jit.is_tracing()
        and not private.is_observed()
        and x.numel() > 0
    )
