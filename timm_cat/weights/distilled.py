"""The `distilled_in1k` weights: a Swin from the Hub, and a correction that ships in the package."""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from safetensors import safe_open

from .checkpoint import Checkpoint, Tensors
from .correction import corrected
from .swin import complete as complete_swin

_logger = logging.getLogger(__name__)

TAG = "distilled_in1k"
CORRECTIONS = Path(__file__).with_name("corrections")
SOURCES = {
    "cat_tiny": "timm/swin_tiny_patch4_window7_224.ms_in22k_ft_in1k",
    "cat_small": "timm/swin_tiny_patch4_window7_224.ms_in22k_ft_in1k",
    "cat_base": "timm/swin_small_patch4_window7_224.ms_in22k_ft_in1k",
}

# Ours and the teacher's, from `benchmarks.score`, and the paper's on all of ImageNet.
_SCORES = {"cat_tiny": (75.9, 85.8, 80.3), "cat_small": (84.2, 85.8, 81.8), "cat_base": (85.5, 87.0, 82.8)}


def _learned(swin: Tensors) -> Tensors:
    """Without the buffers that older files carry."""
    return {name: tensor for name, tensor in swin.items() if not name.endswith(("position_index", "attn_mask"))}


def checksum(swin: Tensors) -> str:
    """Of the values, so that it holds for any file of them."""
    digest = hashlib.sha256()
    for name, tensor in sorted(swin.items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().float().contiguous().numpy().data)
    return digest.hexdigest()


def apply_correction(path: Path, swin: Tensors) -> Tensors:
    with safe_open(path, "pt") as file:
        stated, correction = file.metadata(), {key: file.get_tensor(key) for key in file.keys()}
    swin = {name: tensor.cpu().float() for name, tensor in _learned(swin).items()}
    if checksum(swin) != stated["source_sha256"]:
        raise ValueError(
            f"its checksum is not that of {stated['source']}, which is the only Swin that {TAG} can correct. "
            "Delete a damaged download; for another Swin, name the swin_in1k or swin_init tag"
        )
    return corrected(swin, json.loads(stated["depths"]), correction)


def convert(variant: str, checkpoint: Checkpoint, args: dict[str, Any]) -> Tensors:
    return apply_correction(CORRECTIONS / f"{variant}.safetensors", checkpoint.tensors)


def complete(converted: Tensors, target: Tensors) -> None:
    if "pos_embed.table" not in target and converted.pop("pos_embed.table", None) is not None:
        _logger.warning("pos_embed='none' leaves out the position table of %s, which costs accuracy.", TAG)
    complete_swin(converted, target)


def description(variant: str) -> str:
    """Loading logs the first line, and a card shows all."""
    score, teacher, paper = _SCORES[variant]
    return (
        f"Distilled from {SOURCES[variant]}, not the paper's weights.\n"
        "That Swin's layers, with a correction that was trained briefly to match its outputs, on up to 16,000\n"
        "unlabelled photos from ImageNet's training set.\n"
        f"Top-1 on 1,300 of ImageNet's validation images: {score}, standard error "
        f"{(score * (100 - score) / 1300) ** 0.5:.1f}. Its teacher has {teacher} there, and Swin-T 84.2.\n"
        f"Those images run about 3 points above all of ImageNet, where the paper reports {paper} for its own weights."
    )
