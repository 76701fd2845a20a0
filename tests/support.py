"""Small models, sample data and comparisons that the tests share."""

import argparse
import os
import random
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path

import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from timm_cat.weights.read import read_checkpoint

ROOT = Path(__file__).parents[1]
GOLDEN = ROOT / "tests/golden/cat_mini_official.pth"
MINI_CAT = {"embed_dim": 8, "depths": (1, 1, 2, 1), "num_heads": (1, 2, 2, 4), "num_classes": 10}
MINI_VIT = {"embed_dim": 24, "depth": 2, "num_heads": 2, "dim_head": 8, "num_classes": 10}
MINIS = {
    "cat": ("cat_tiny", MINI_CAT | {"depths": (1, 1), "num_heads": (1, 2), "img_size": 64}),
    "vit": ("vit_classic_tiny_patch4_32", MINI_VIT),
    "sincos": ("vit_sincos_tiny_patch4_32", MINI_VIT),
}


def dense(model):
    """Moves every weight off its start, where zeros and ones would hide faults."""
    with torch.no_grad():
        for parameter in model.parameters():
            scale = 0.5 * parameter.shape[1] ** -0.5 if parameter.dim() == 2 else 0.1
            parameter.add_(torch.randn_like(parameter), alpha=scale)
    return model.eval()


def mini(kind="cat", **args):
    name, defaults = MINIS[kind]
    return dense(timm.create_model(name, **defaults | {"drop_path_rate": 0.0} | args))


def random_architecture(seed):
    """A CAT for an even seed, and a ViT for an odd one."""
    pick = random.Random(seed).choice
    args = {"in_chans": pick([1, 3, 4]), "num_classes": pick([0, 3, 11]), "patch_norm": pick([True, False])}
    if seed % 2:
        return pick(["vit_classic_tiny_patch4_32", "vit_sincos_tiny_patch4_32"]), args | {
            "img_size": pick([16, (12, 24)]),
            "patch_size": pick([4, (2, 4)]),
            "embed_dim": pick([12, 15]),
            "depth": pick([1, 2]),
            "num_heads": pick([1, 3]),
            "dim_head": pick([5, 12]),
            "mlp_dim": pick([7, 32]),
            "global_pool": pick(["token", "avg"]),
        }
    stages = range(pick([1, 2, 3]))
    return "cat_tiny", args | {
        "img_size": pick([32, (24, 40)]),
        "patch_size": pick([2, 4]),
        "embed_dim": pick([6, 12]),
        "depths": [pick([1, 2]) for _ in stages],
        "num_heads": [pick([1, 2, 3]) for _ in stages],
        "window_size": [pick([1, 2, 3, 7]) for _ in stages],
        "mlp_ratio": pick([1.0, 2.5, 4.0]),
        "qkv_bias": pick([True, False]),
        "pos_embed": pick(["learn", "none"]),
    }


def set_fused(model, fused):
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = fused
    return model


def agree(actual, expected, precision):
    """The limits that the docs give."""
    for got, wanted in zip(*([x] if isinstance(x, torch.Tensor) else x for x in (actual, expected)), strict=True):
        if precision == "float32":
            close(got, wanted, 1e-4 * max(1, wanted.abs().max().item()))
        else:
            assert relative_error(got, wanted) <= {"float16": 0.02, "bfloat16": 0.1, "int8": 0.25}[precision]


def plain():
    """Within this context every module is called, as a global hook must see them all."""
    return torch.nn.modules.module.register_module_forward_pre_hook(lambda *_: None)


class _RoundedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in ("mm", "addmm", "bmm", "convolution"):
            is_rounded = [isinstance(a, torch.Tensor) and a.is_cpu and a.dtype == torch.float32 for a in args]
            args = [a.half().float() if rounded else a for a, rounded in zip(args, is_rounded, strict=True)]
        return operator(*args, **kwargs or {})


@contextmanager
def tf32():
    """As train.py sets it. On the CPU, float32 products then lose the same 13 bits."""
    before, torch.backends.cuda.matmul.allow_tf32 = torch.backends.cuda.matmul.allow_tf32, True
    try:
        with nullcontext() if torch.cuda.is_available() else _RoundedProducts():
            yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def gradients(model, images):
    model.zero_grad()
    model(images).square().mean().backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@cache
def golden():
    tensors = load_file(GOLDEN.with_name("cat_mini_expected.safetensors"))
    return {name: tensor / 32 if name.endswith("/input") else tensor for name, tensor in tensors.items()}


def golden_state():
    return {name: tensor.clone() for name, tensor in read_checkpoint(GOLDEN).tensors.items()}


def photo(name="chelsea"):
    import skimage.data  # Not at the top: the GPU tests need only pytest.

    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def photo_batch(model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torch.stack([transform(photo(name)) for name in ("chelsea", "coffee", "astronaut", "rocket")])


def colour_folder(root, per_class=8):
    """A dataset whose classes are colours. Their names sort differently as numbers and as text."""
    for split in ("train", "validation"):
        for channel, name in enumerate(("2-red", "10-green", "blue")):
            (root / split / name).mkdir(parents=True)
            for index in range(per_class):
                pixels = torch.randint(0, 120, (50 + index, 60, 3), dtype=torch.uint8)
                pixels[..., channel] += 120
                Image.fromarray(pixels.numpy()).save(root / split / name / f"{split}-{name}-{index}.png")
    return root


def train_args(**stated):
    """What train.py saves as `args`, as far as loading reads it."""
    return argparse.Namespace(**{"model": "cat_tiny", "model_kwargs": {}} | stated)


def python(*args, env=None, check=True, cwd=ROOT):
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, env=os.environ | (env or {}), cwd=cwd, capture_output=True, text=True)
    assert not (check and result.returncode), result.stdout[-3000:] + result.stderr[-5000:]
    return result
