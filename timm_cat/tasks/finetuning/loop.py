"""train.py's loop for one device, from timm's own loader, task, optimizer and scheduler."""

import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from timm.data import create_loader
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2, scheduler_kwargs
from timm.task import ClassificationTask
from tqdm import tqdm

from ..devices import mixed_precision
from .data import Photos
from .progress import Progress

SAVE_EVERY_SECONDS = 300


class Trainer:
    def __init__(self, model: Any, photos: Photos, settings: dict[str, Any], device: torch.device) -> None:
        self.model, self.settings, self.device = model, settings, device
        self.loader = create_loader(
            photos,  # type: ignore[arg-type]
            batch_size=min(settings["batch_size"], len(photos)),
            is_training=True,
            interpolation=settings["train_interpolation"],
            num_workers=1 if device.type == "cpu" else min(os.cpu_count() or 1, 8),
            device=device,
            **{key: settings[key] for key in ("scale", "ratio", "color_jitter")},
            **{key: photos.preprocess.config[key] for key in ("input_size", "mean", "std")},
        )
        smoothing = {"smoothing": settings["smoothing"]}
        self.task = ClassificationTask(model, criterion_kwargs=smoothing, device=device, verbose=False)
        self.optimizer = create_optimizer_v2(
            model, settings["opt"], settings["lr"], settings["weight_decay"], **settings["opt_kwargs"]
        )
        schedule = scheduler_kwargs(Namespace(**settings))
        self.scheduler: Any = create_scheduler_v2(self.optimizer, **schedule, updates_per_epoch=len(self.loader))[0]
        self.dtype = mixed_precision(device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.parts = {"model": model, "optimizer": self.optimizer}

    def _update(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype is not None):
            loss = self.task(images, labels)["loss"]
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.settings["clip_grad"])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return loss.detach()

    def run(self, done: int, progress: Progress, validate: Callable[[], Any]) -> Any:
        """Goes on from `done` updates, and returns the last validation."""
        per_epoch, epochs, saved_at = len(self.loader), self.settings["epochs"], time.monotonic()
        with tqdm(desc="Training", total=epochs * per_epoch, initial=done, unit="batch", mininterval=1) as bar:
            for epoch in range(done // per_epoch, epochs):
                self.model.train()
                losses = []
                for images, labels in islice(self.loader, (epoch + 1) * per_epoch - done):
                    self.scheduler.step_update(done)
                    losses.append(self._update(images, labels))
                    done += 1
                    bar.update()
                    if done % per_epoch and time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                        progress.save(done, self.parts)
                        saved_at = time.monotonic()
                loss = torch.stack(losses).mean().item()
                if not loss < float("inf"):
                    raise RuntimeError(f"The loss is {loss} in epoch {epoch + 1}, so training has stopped")
                if epoch + 1 < epochs:
                    progress.save(done, self.parts)
                    saved_at = time.monotonic()
                result = validate()
                bar.write(f"Epoch {epoch + 1} of {epochs}: loss {loss:.3f}. {result.summary()}", file=sys.stderr)
        return result
