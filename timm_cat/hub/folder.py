"""Writing a Hub folder, whole or not at all."""

import gc
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..fast.agreement import check_agreement
from ..files import refuse_to_overwrite, staged
from ..loading import load_model
from ..modes import evaluating
from ..preprocessing import data_config
from ..weights.read import CHECKSUM_KEY, checksum
from .card import model_card
from .config import hub_config

WEIGHTS, CARD, CONFIG = FILES = ("model.safetensors", "README.md", "config.json")


def write_description(config: dict[str, Any], folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    (folder / CARD).write_text(model_card(config, name), encoding="utf-8", errors="backslashreplace")


def _write_weights(model: Any, folder: Path) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt", CHECKSUM_KEY: checksum(tensors)})
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors may make a file that only its owner can read.


@torch.no_grad()
def _probe(model: Any) -> Tensor:
    images = torch.randn(1, *data_config(model)["input_size"], generator=torch.Generator().manual_seed(0))
    with evaluating(model):
        return model(images.to(next(model.parameters())))


def _move_into_place(new: Path, target: Path) -> None:
    if not target.exists():
        new.rename(target)
        return
    # The config goes first and comes back last, so that no reader pairs it with the other model's weights.
    (target / CONFIG).unlink(missing_ok=True)
    for name in FILES:
        (new / name).replace(target / name)


def check_target(target: Path, force: bool) -> None:
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file: name a folder to write")
    if not force:
        refuse_to_overwrite(target)


def save_model(model: Any, folder: str | os.PathLike[str], force: bool = False, repo_id: str | None = None) -> None:
    """Writes the weights, config and card, once they have been loaded back and have given the same outputs.

    Args:
        model: From `timm.create_model` or `load_model`. Its `pretrained_cfg` gives the preprocessing and labels.
        folder: Where to write.
        force: Replace those three files in a folder that is not empty. Its other files stay.
        repo_id: The Hub repository for the card's example.
    """
    target = Path(folder)
    check_target(target, force)
    config = hub_config(model)
    with staged(target) as new:
        write_description(config, new, f"hf-hub:{repo_id}" if repo_id else f"local-dir:{target.resolve().name}")
        _write_weights(model, new)
        expected = _probe(model)
        del model  # Where the caller kept no reference, two models are never in memory at once.
        gc.collect()
        loaded = load_model(new, device=expected.device, dtype=expected.dtype)
        check_agreement(_probe(loaded), expected, "float32", "The saved model")
        _move_into_place(new, target)
