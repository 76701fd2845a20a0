"""The Swin that a CAT is made from and taught by."""

from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from timm_cat.files import place, staged

from .photos import SMALL, Batch


class Lesson(NamedTuple):
    """What the teacher makes of a batch. Maps are NHWC."""

    third_stage: Tensor  # Each token scaled to unit variance.
    token_logits: Tensor  # The classifier on each last token. Their mean is the image's logits.

    @property
    def logits(self) -> Tensor:
        return self.token_logits.mean((1, 2))


class Teacher:
    """With a `cache` folder it looks at each batch once, even across runs and sizes."""

    def __init__(self, hub_id: str, device: torch.device, cache: Path | None = None) -> None:
        name = hub_id.removeprefix("timm/")
        self.swin: Any = timm.create_model(name, pretrained=True).eval().requires_grad_(False).to(device)
        self.device, self.cache, self._side = device, cache and cache / name, SMALL

    def _set_side(self, side: int) -> None:
        if side != self._side:
            self.swin.set_input_size(img_size=(side, side), window_size=(7, 7))
            self.swin.to(self.device)
            self._side = side

    def _look(self, pixels: Tensor) -> dict[str, Tensor]:
        self._set_side(pixels.shape[-1])
        third = self.swin.layers[:3](self.swin.patch_embed(pixels.to(self.device)))
        last = self.swin.norm(self.swin.layers[3](third))
        return {"third": F.layer_norm(third, third.shape[-1:]).half(), "last": last.half()}

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Lesson:
        path = self.cache and self.cache / f"{batch.key}.safetensors"
        if path and path.exists():
            maps = load_file(path, str(self.device))
        else:
            maps = self._look(batch.pixels)
            if path:
                with staged(path) as new:
                    save_file(maps, new)
                    place(new, path, force=True)
        return Lesson(maps["third"].float(), self.swin.head.fc(maps["last"].float()).float())
