"""From a folder of photos to a correction, a Hub folder and their figures."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tqdm import tqdm

from timm_cat import save_model
from timm_cat.files import place, staged
from timm_cat.loading.labels import imagenet_names
from timm_cat.tasks.finetuning.progress import progress_in
from timm_cat.weights import distilled, placement
from timm_cat.weights.checkpoint import Tensors
from timm_cat.weights.correction import corrected

from .adjustable import make_adjustable, plain_weights
from .divergence import summary
from .objective import new_optimizer
from .pack import pack
from .photos import LARGE, SMALL, Crops, centre_crops, split
from .start import Start, depths_of, make_start, new_student, small_crops
from .teacher import Teacher
from .train import train

_START = "start.safetensors"


@dataclass
class Settings:
    variant: str
    steps: int
    rate: float
    first_stage: int  # Counted from 1. Earlier ones keep their start.
    rank: int | None  # Of each matrix's change.
    cpsa_rate: float  # Relative to `rate`.
    survey_batches: int
    seed: int = 0
    batch_size: int = 8
    held_out: int = 320


DEFAULTS = {
    "cat_tiny": Settings(
        "cat_tiny", steps=1600, rate=1.5e-3, first_stage=2, rank=None, cpsa_rate=0.25, survey_batches=128
    ),
    "cat_small": Settings(
        "cat_small", steps=1600, rate=1.2e-3, first_stage=3, rank=32, cpsa_rate=0.75, survey_batches=16
    ),
    "cat_base": Settings(
        "cat_base", steps=2200, rate=1.5e-3, first_stage=3, rank=64, cpsa_rate=0.75, survey_batches=16
    ),
}


def _write(tensors: Tensors, path: Path, metadata: dict[str, str] | None = None) -> None:
    with staged(path) as new:
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, new, metadata)
        place(new, path, force=True)


def _start(settings: Settings, teacher: Teacher, photos: list[str], kept_at: Path) -> Start:
    if not kept_at.exists():
        start = make_start(settings.variant, teacher.swin, photos, settings.seed, settings.survey_batches)
        groups = zip(Start._fields, (start.student.state_dict(), start.plan, start.code_readers), strict=True)
        _write({f"{group}/{name}": tensor for group, tensors in groups for name, tensor in tensors.items()}, kept_at)
    kept = load_file(kept_at)
    weights, plan, code_readers = (placement.under(kept, f"{group}/") for group in Start._fields)
    return Start(new_student(settings.variant, weights).to(teacher.device), plan, code_readers)


def distill(settings: Settings, folder: Path, out: Path, device: torch.device, cache: Path | None = None) -> None:
    variant, source = settings.variant, distilled.SOURCES[settings.variant]
    correction = out / f"{variant}.safetensors"
    if correction.exists():
        raise FileExistsError(f"{out} holds a finished {variant}: name another folder")
    photos, unseen = split(folder, settings.held_out)
    names = "\n".join(os.path.relpath(path, folder) for path in photos)
    job = asdict(settings) | {"photos": hashlib.sha256(os.fsencode(names)).hexdigest()}
    held_out = {SMALL: centre_crops(unseen, SMALL), LARGE: centre_crops(unseen[: len(unseen) * 3 // 16 or 1], LARGE)}
    teacher = Teacher(source, device, cache)

    with progress_in(out, job) as progress:
        if progress.restore({}, force=False) is None:  # Another job's folder is refused before any work.
            progress.path.with_name(_START).unlink(missing_ok=True)
        student, plan, code_readers = _start(settings, teacher, photos, progress.path.with_name(_START))
        torch.manual_seed(settings.seed)
        trained = ("head", *(f"stages.{i}" for i in range(settings.first_stage - 1, len(student.stages))))
        pixels = torch.cat(list(small_crops(photos, 4, settings.seed + 3, device)))
        make_adjustable(student, pixels, trained, settings.rank, code_readers)

        def report(step: int) -> None:
            if step in (settings.steps // 3, 2 * settings.steps // 3):
                now = new_student(variant, plain_weights(student)).to(device)
                tqdm.write(f"Step {step}: {json.dumps(summary(now, teacher, held_out[SMALL]))}")

        crops, basis = Crops(photos, settings.batch_size, settings.seed), plan.get("basis.2")
        optimizer = new_optimizer(student, trained, settings.rate, settings.cpsa_rate)
        train(student, teacher, crops, settings.steps, optimizer, basis, progress, report)

        swin = {name: tensor.cpu() for name, tensor in teacher.swin.state_dict().items()}
        packed = pack(
            plain_weights(student), placement.place(swin, depths_of(student), plan), plan, bool(settings.rank)
        )
        model = new_student(variant, corrected(swin, depths_of(student), packed))
        figures = {side: summary(model.to(device), teacher, batches, True) for side, batches in held_out.items()}
        record = {"settings": asdict(settings), "photos": len(photos), "held_out": figures}
        tqdm.write(json.dumps(record, indent=2))
        model.pretrained_cfg["description"] = (
            f"Distilled from {source} on {len(photos):,} photos, not the paper's weights."
        )
        save_model(model.cpu(), out / variant, labels=imagenet_names(), force=True)
        metadata = {"source": source, "source_sha256": distilled.checksum(swin), "run": json.dumps(record)}
        _write(packed, correction, metadata | {"depths": json.dumps(depths_of(student))})
