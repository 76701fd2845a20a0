"""The student before training: a CAT with a Swin's weights in place, fitted without gradients."""

import copy
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor
from tqdm import tqdm

from timm_cat.layers import CPSA
from timm_cat.weights.checkpoint import Tensors
from timm_cat.weights.placement import place

from .follow import Follower
from .narrow import fit_narrow
from .photos import SMALL, Crops
from .plan import make_plan
from .position import carry_code
from .survey import Place, survey


class Start(NamedTuple):
    student: Any
    plan: Tensors  # If the student is narrower than the Swin.
    code_readers: Tensors  # By layer, the rows that find the position code in its inputs.


@torch.no_grad()
def new_student(variant: str, weights: Tensors) -> Any:
    """What `weights` lacks starts as the identity."""
    student = timm.create_model(variant, drop_path_rate=0.0).eval().requires_grad_(False)
    for name, parameter in student.named_parameters():
        parameter.fill_("norm" in name and name.endswith("weight"))
    for layer in student.modules():
        if isinstance(layer, CPSA):
            # Nearly uniform attention over unchanged values. From zero, queries and keys would get no gradient.
            identity = torch.eye(layer.proj.in_features)
            layer.qkv.weight.copy_(torch.cat([0.2 * identity, 0.2 * identity, identity]))
    student.load_state_dict(dict(student.state_dict()) | weights)
    return student


def depths_of(student: Any) -> list[int]:
    return [len(stage.blocks) for stage in student.stages]


def small_crops(photos: list[str], batches: int, seed: int, device: torch.device) -> Iterator[Tensor]:
    crops = Crops(photos, 8, seed)
    every = (crops[number].pixels for number in count())
    return islice((pixels.to(device) for pixels in every if pixels.shape[-1] == SMALL), batches)


def _without_shifts(swin: Any) -> Any:
    """The nearest thing to the teacher that a CAT's IPSA blocks can follow token by token."""
    swin = copy.deepcopy(swin)
    for block in swin.modules():
        if hasattr(block, "shift_size"):
            block.shift_size, block.attn_mask = (0, 0), None
    return swin


def _surveyed(swin: Any, photos: list[str], seed: int, batches: int) -> dict[str, Place]:
    crops = small_crops(photos, batches, seed + 1, swin.norm.weight.device)
    return survey(swin, tqdm(crops, "Surveying", batches, unit="batch"))


def _narrow_start(variant: str, swin: Any, photos: list[str], seed: int, batches: int) -> Start:
    outline: Any = timm.create_model(variant, device="meta")
    swin, device = _without_shifts(swin), swin.norm.weight.device
    places = _surveyed(swin, photos, seed, batches)
    plan = make_plan(swin, places, outline.embed_dim)
    student = new_student(variant, place(swin.state_dict(), depths_of(outline), plan)).to(device)
    pixels = torch.cat(list(small_crops(photos, min(batches, 24), seed + 2, device)))
    fit_narrow(student, swin, plan, places, pixels[:32])
    # The last stage's blocks stay as they are: refitted on so few tokens, they give faint logits.
    follower = Follower(student, swin, plan, pixels)
    for stage in tqdm(range(len(student.stages) - 1), "Fitting", unit="stage"):
        follower.blocks(stage)
        follower.merge(stage + 1)
    return Start(student, plan, {})


def _full_width_start(variant: str, swin: Any, photos: list[str], seed: int, batches: int) -> Start:
    swin, depths = copy.deepcopy(swin), depths_of(timm.create_model(variant, device="meta"))
    table, code_reader = carry_code(swin, _surveyed(swin, photos, seed, batches))
    student = new_student(variant, place(swin.state_dict(), depths, {}) | {"pos_embed.table": table})
    return Start(student, {}, {"stages.2.downsample.reduction": code_reader})


@torch.no_grad()
def make_start(variant: str, swin: Any, photos: list[str], seed: int, survey_batches: int) -> Start:
    is_narrow = timm.create_model(variant, device="meta").embed_dim < swin.embed_dim
    return (_narrow_start if is_narrow else _full_width_start)(variant, swin, photos, seed, survey_batches)
