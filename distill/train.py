"""The training loop."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from timm_cat.tasks.devices import mixed_precision
from timm_cat.tasks.finetuning.progress import Progress

from .objective import loss, respond
from .photos import Crops
from .teacher import Teacher

_SAVE_EVERY_SECONDS = 120
_WARM_UP_STEPS = 20


def train(
    student: Any,
    teacher: Teacher,
    crops: Crops,
    steps: int,
    optimizer: torch.optim.Optimizer,
    third_basis: Tensor | None,
    progress: Progress,
    after_step: Callable[[int], None],
) -> None:
    """Goes on from what `progress` holds, and ends with the same weights as without the stop."""
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP_STEPS, 1, 1.25 * (1 - step / steps))
    )
    parts = {"student": student, "optimizer": optimizer, "schedule": schedule}
    done, saved_at = progress.restore(parts, force=False) or 0, time.monotonic()
    if not done:
        progress.save(0, parts)  # The start took long, and is kept only beside a record of its job.
    device = teacher.device
    workers = 0 if device.type == "cpu" else min(torch.get_num_threads(), 8)
    loader = torch.utils.data.DataLoader(crops, batch_size=None, sampler=range(done, steps), num_workers=workers)
    bar = tqdm(loader, "Training", steps, unit="batch", initial=done)
    for step, batch in enumerate(bar, start=done + 1):
        with torch.autocast(device.type, torch.bfloat16, enabled=mixed_precision(device) == torch.bfloat16):
            lesson, response = teacher(batch), respond(student, batch.pixels.to(device))
        error = loss(response, lesson, third_basis)
        error.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        bar.set_postfix(loss=f"{error.item():.2f}", refresh=False)
        after_step(step)
        if step == steps or time.monotonic() - saved_at > _SAVE_EVERY_SECONDS:
            progress.save(step, parts)
            saved_at = time.monotonic()
