"""Writing a Hub folder, whole or not at all."""

import gc
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ..engines.agreement import check_agreement
from ..engines.modes import evaluating
from ..files import place, refuse_to_overwrite, staged
from ..loading.labels import Labels
from ..loading.load import load_model
from ..weights.description import KEY, as_json, as_text, describe
from ..weights.preprocessing import data_config
from ..weights.read import CHECKSUM_KEY, checksum
from .card import model_card
from .config import hub_config

WEIGHTS, CARD, CONFIG = FILES = ("model.safetensors", "README.md", "config.json")


def write_description(config: dict[str, Any], folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG).write_text(as_json(config, indent=2) + "\n", encoding="utf-8")
    (folder / CARD).write_text(model_card(config, name), encoding="utf-8", errors="backslashreplace")


def _with_standard_head(model: Any) -> dict[str, Tensor]:
    """The state dict, with a classifier that was replaced by hand under the names that a loader expects."""
    tensors = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith("head.")}
    layers = [module for module in model.head.modules() if list(module.parameters(recurse=False))]
    if len(layers) > 1 or not all(isinstance(layer, nn.Linear) for layer in layers):
        kinds = ", ".join(type(layer).__name__ for layer in layers)
        raise ValueError(f"A Hub folder's classifier is one linear layer, and this model's head has {kinds}")
    for layer in layers:
        name = model.pretrained_cfg["classifier"]
        bias = layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
        tensors |= {f"{name}.weight": layer.weight.detach(), f"{name}.bias": bias.detach()}
    return tensors


def _write_weights(model: Any, config: dict[str, Any], folder: Path) -> None:
    tensors = {name: tensor.cpu().contiguous() for name, tensor in _with_standard_head(model).items()}
    facts = describe(model)  # For when the file is taken out of its folder.
    facts.cfg |= {"label_names": config["pretrained_cfg"]["label_names"], "label_descriptions": None}
    save_file(tensors, folder / WEIGHTS, {"format": "pt", CHECKSUM_KEY: checksum(tensors), KEY: as_text(facts)})
    shutil.copymode(folder / CONFIG, folder / WEIGHTS)  # safetensors may make a file that only its owner can read.


@torch.no_grad()
def _probe(model: Any) -> Tensor:
    images = torch.randn(1, *data_config(model)["input_size"], generator=torch.Generator().manual_seed(0))
    with evaluating(model):
        return model(images.to(next(model.parameters())))


def _move_into_place(new: Path, target: Path, force: bool) -> None:
    if not target.exists():
        with suppress(OSError):  # Another writer has made the folder meanwhile.
            new.rename(target)
            return
    # The config goes first and comes back last, so that no reader pairs it with the other model's weights.
    if force:
        (target / CONFIG).unlink(missing_ok=True)
    for name in FILES:
        place(new / name, target / name, force)


def check_target(target: Path, force: bool) -> None:
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file: name a folder to write")
    if not force:
        refuse_to_overwrite(target)


def save_model(
    model: Any,
    folder: str | os.PathLike[str],
    force: bool = False,
    repo_id: str | None = None,
    labels: Labels | None = None,
) -> None:
    """Writes the weights, config and card, once they have been loaded back and have given the same outputs.

    Args:
        model: From `timm.create_model` or `load_model`. Its `pretrained_cfg` gives the preprocessing and labels.
        folder: Where to write.
        force: Replace those three files in a folder that is not empty. Its other files stay.
        repo_id: The Hub repository for the card's example.
        labels: Class names, a file of them, or the training folder, in place of the model's own.
    """
    target = Path(folder)
    check_target(target, force)
    config = hub_config(model, labels)
    with staged(target) as new:
        write_description(config, new, f"hf-hub:{repo_id}" if repo_id else f"local-dir:{target.resolve().name}")
        _write_weights(model, config, new)
        expected = _probe(model)
        del model  # Where the caller kept no reference, two models are never in memory at once.
        gc.collect()
        loaded = load_model(new, device=expected.device, dtype=expected.dtype)
        check_agreement(_probe(loaded), expected, "float32", "The saved model")
        _move_into_place(new, target, force)
