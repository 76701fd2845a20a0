"""How far a student is from its teacher."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from timm_cat.layers import CPSA

from .photos import Batch
from .teacher import Teacher


def divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    """Kullback-Leibler, for each image."""
    return F.kl_div(logits.log_softmax(1), wanted.log_softmax(1), reduction="none", log_target=True).sum(1)


@torch.no_grad()
def compare(student: Any, teacher: Teacher, batches: list[Batch], with_cpsa: bool = True) -> tuple[Tensor, Tensor]:
    """For each image, the divergence and whether the top classes agree."""
    silenced = [] if with_cpsa else [layer for layer in student.modules() if isinstance(layer, CPSA)]
    hooks = [layer.register_forward_hook(lambda layer, inputs, output: 0 * output) for layer in silenced]
    logits = torch.cat([student(batch.pixels.to(teacher.device)) for batch in batches])
    for hook in hooks:
        hook.remove()
    wanted = torch.cat([teacher(batch).logits for batch in batches])
    return divergence(logits, wanted), logits.argmax(1) == wanted.argmax(1)


def summary(student: Any, teacher: Teacher, batches: list[Batch], with_cpsa_off: bool = False) -> dict[str, float]:
    divergences, agrees = compare(student, teacher, batches)
    figures = {"divergence": divergences.mean(), "agreement": agrees.float().mean()}
    if with_cpsa_off:
        rise = compare(student, teacher, batches, with_cpsa=False)[0] - divergences
        figures |= {"rise_without_cpsa": rise.mean(), "its_standard_error": rise.std(correction=0) / len(rise) ** 0.5}
    return {"photos": len(agrees)} | {name: round(float(value), 4) for name, value in figures.items()}
