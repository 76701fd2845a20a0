"""`finetune`."""

import hashlib
import os
import sys
from pathlib import Path
from typing import Any

import torch
from timm.utils import random_seed

from ...hub.folder import check_target, save_model
from ...layers.options import MAX_IMG_SIZE, integer
from ...loading.load import load_model, outline
from ..class_folders import Classes, hold_out
from ..devices import choose_device
from ..evaluate import Evaluation, evaluate_classes
from ..images import Preprocessor
from . import few_photos
from .data import Photos, find_photos, without_unreadable
from .loop import Trainer
from .progress import progress_in
from .settings import recipe, sizing, suitable_size


def _start(source: str, classes: Classes, img_size: int | None, settings: dict[str, Any]) -> Any:
    """The source's weights under a new head, reading photos as `predict` does by default."""
    shape = outline(source)
    options = {"drop_path_rate": settings["drop_path"], "crop_pct": settings["crop_pct"], "crop_mode": "center"}
    img_size = img_size or suitable_size(shape, [path for paths in classes.values() for path in paths])
    if img_size and (img_size, img_size) != tuple(shape.pretrained_cfg["input_size"][1:]):
        options |= sizing(shape, img_size)
    model = load_model(source, num_classes=len(classes), global_pool=shape.global_pool or "avg", **options)
    model.forget_classes()
    model.set_meaning(input_img_mode=None)
    model.pretrained_cfg.update(label_names=list(classes), num_classes=len(classes))
    with torch.no_grad():
        for parameter in model.get_classifier().parameters():
            parameter.mul_(settings["head_init_scale"])
    return model


def _fingerprint(data: Path, *splits: Classes) -> str:
    digest = hashlib.sha256()
    for path in (path for split in splits for group in split.values() for path in group):
        digest.update(repr((os.path.relpath(path, data), os.path.getsize(path))).encode())
    return digest.hexdigest()


def _describe(cfg: dict[str, Any], photos: int, epochs: int, result: Evaluation) -> str:
    start = ".".join(filter(None, (cfg["architecture"], cfg.pop("tag", None))))
    return (
        f"Fine-tuned from {start}. Classes: {len(result.names)}. Training photos: {photos:,}. Epochs: {epochs}.\n"
        f"{result.summary()}, kept out of training.\nIts start: {cfg.get('description', 'not stated.')}"
    )


def finetune(
    data: str | os.PathLike[str],
    out: str | os.PathLike[str],
    model: str | os.PathLike[str] | None = None,
    epochs: int | None = None,
    img_size: int | None = None,
    device: str | torch.device | None = None,
    seed: int = 42,
    force: bool = False,
) -> Evaluation:
    """Trains on class folders, writes a Hub folder, and returns its validation. The same call resumes a stopped run.

    Args:
        data: A folder for each class, or `train` and perhaps `validation` folders that hold them.
        out: The Hub folder to write.
        model: The start: anything that `load_model` takes. By default, the recipe's.
        epochs: By default the recipe's, or fewer with few photos on a CPU.
        img_size: The side to train at. By default the model's own, or for thumbnails half a CAT's.
        device: By default cuda where there is one, else cpu.
        seed: For the validation split, the order and the crops.
        force: Replace a model in `out`, or an unfinished run with other settings.
    """
    data, out, settings, device = Path(data), Path(out), recipe(), choose_device(device)
    source = os.fspath(model or settings["model"])
    for name, value, most in (("epochs", epochs, None), ("img_size", img_size, MAX_IMG_SIZE)):
        integer(name, 1 if value is None else value, most=most)
    check_target(out, force)
    training, validation = find_photos(data)
    random_seed(seed)  # Where train.py does, so that the two begin with the same batches.
    net = _start(source, training, img_size, settings).to(device)
    preprocess = Preprocessor(net)
    training = without_unreadable(training, preprocess)
    if validation:
        validation = without_unreadable(validation, preprocess)
    else:
        training, validation = hold_out(training, seed)
    if not any(validation.values()):
        raise ValueError(f"Each class in {data} has a single photo, which leaves none to validate on")

    photos = Photos(training, preprocess)
    is_few = len(photos) < few_photos.LIMIT
    if is_few:
        settings = few_photos.adapted(settings, preprocess.config["input_size"], device)
    settings["epochs"] = epochs or settings["epochs"]
    job = {"model": source, "epochs": settings["epochs"], "img_size": img_size, "seed": seed}
    with progress_in(out, job | {"photos": _fingerprint(data, training, validation)}) as progress:
        trainer = Trainer(net, photos, settings, device)
        done = progress.restore(trainer.parts, force)
        size = "×".join(map(str, preprocess.config["input_size"][1:]))
        print(f"Training on {len(photos):,} photos of {len(training):,} classes, at {size}.", file=sys.stderr)
        if done is not None:
            print(f"Resuming after {done:,} batches.", file=sys.stderr)
            random_seed(seed + done)
        elif is_few:
            few_photos.fit_head(net, photos.samples)
            progress.save(0, trainer.parts)
        result = trainer.run(done or 0, progress, lambda: evaluate_classes(net, validation, settings["batch_size"]))
        del trainer  # Its workers and the optimizer's memory.
        net.pretrained_cfg["description"] = _describe(net.pretrained_cfg, len(photos), settings["epochs"], result)
        save_model(net, out, force)
    return result
