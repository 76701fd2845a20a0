"""A ViT that pools by its class token needs no other token from its last block."""

from typing import Any

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from . import guard, private
from .blocks import VIT_CHILDREN

_METHODS = {name: guard.shipped(VisionTransformer, name) for name in ("forward_features", "forward_head", "pool")}
_CHILDREN = ["patch_embed", "pos_drop", "patch_drop", "norm_pre", "blocks", "norm", "fc_norm", "head_drop", "head"]
_BLOCKS: list[type] = []


def know_vit_block(cls: Any) -> Any:
    """Names the class whose `forward` is skipped here."""
    guard.know(cls, **VIT_CHILDREN)
    _BLOCKS.append(cls)
    return cls


def reads_only_class_token(vit: Any) -> bool:
    for name, method in _METHODS.items():
        if getattr(type(vit), name) is not method or name in vit.__dict__:
            return False
    blocks = vit.blocks
    last: Any = blocks[-1] if type(blocks) is nn.Sequential and len(blocks) else None
    return (
        vit.global_pool == "token"
        and not vit.grad_checkpointing
        and list(private.children(vit)) == _CHILDREN
        and guard.is_plain(blocks, nn.Sequential)
        and guard.is_known(last, tuple(_BLOCKS), blocks)
        and guard.is_known(vit.norm, guard.NORM, vit)
        and last.attn.qkv.bias is None
    )


def _attend_from_class_token(attn: Any, x: Tensor) -> Tensor:
    """With one query, the key and value projections move to the query's side, so no other token is projected."""
    wq, wk, wv = attn.qkv.weight.unflatten(0, (3, attn.num_heads, attn.head_dim)).unbind(0)
    queries = (x[:, 0] @ wq.flatten(0, 1).T).unflatten(1, (attn.num_heads, -1)).transpose(0, 1)
    queries = (queries * attn.head_dim**-0.5) @ wk  # (heads, batch, dim)
    weights = torch.softmax(queries.transpose(0, 1) @ x.transpose(1, 2), dim=-1)
    mixed = (weights @ x).transpose(0, 1) @ wv.transpose(1, 2)
    return attn.proj(mixed.transpose(0, 1).flatten(1).unsqueeze(1))


def run_for_class_token(vit: Any, images: Tensor) -> Tensor | None:
    """`vit.forward_features(images)[:, :1]`, where the head reads no more than that."""
    if not (guard.is_known_input(images) and reads_only_class_token(vit)):
        return None
    *blocks, last = vit.blocks
    x = vit.norm_pre(vit.patch_drop(vit._pos_embed(vit.patch_embed(images))))
    for block in blocks:
        x = block(x)
    x = x[:, :1] + last.drop_path1(_attend_from_class_token(last.attn, last.norm1(x)))
    return vit.norm(x + last.drop_path2(last.mlp(last.norm2(x))))
