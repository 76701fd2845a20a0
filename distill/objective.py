"""What training minimises, and how fast it moves each kind of weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .adjustable import Adjustable
from .divergence import divergence
from .teacher import Lesson


def _distance(ours: Tensor, theirs: Tensor) -> Tensor:
    """Not squared, as Swin's maps have outlying tokens that no student could place."""
    return ((ours - theirs).square().mean(-1) + 1e-6).sqrt().mean()


def _per_image(x: Tensor) -> Tensor:
    """At unit variance. A student could otherwise lower its error by shrinking its logits."""
    return F.layer_norm(x, x.shape[1:])


def respond(student: Any, pixels: Tensor) -> Lesson:
    third = student.stages[:3](student.pos_embed(student.patch_embed(pixels)))
    last = student.norm(student.stages[3](third).permute(0, 2, 3, 1))
    return Lesson(F.layer_norm(third.permute(0, 2, 3, 1).float(), third.shape[1:2]), student.head.fc(last).float())


def loss(ours: Lesson, theirs: Lesson, third_basis: Tensor | None) -> Tensor:
    """An image's logits say little about so many weights. Its tokens say more."""
    third = theirs.third_stage
    if third_basis is not None:
        third = F.layer_norm(third @ third_basis.to(third), third_basis.shape[1:])
    spread = third.std((0, 1, 2))
    classes = divergence(ours.logits, theirs.logits) + 4 * divergence(ours.logits / 2, theirs.logits / 2)
    return (
        classes.mean() / 2
        + 3 * _distance(_per_image(ours.logits), _per_image(theirs.logits))
        + 3 * _distance(_per_image(ours.token_logits), _per_image(theirs.token_logits))
        + _distance(ours.third_stage / spread, third / spread)
    )


def new_optimizer(student: Any, trained: tuple[str, ...], rate: float, cpsa_rate: float) -> torch.optim.Optimizer:
    """Only CPSA's norms train. After the others comes a layer that can do all that they could."""

    def unfrozen(part: str) -> list[Tensor]:
        return [
            p.requires_grad_() for name, p in student.named_parameters() if name.startswith(trained) and part in name
        ]

    matrices = [p for layer in student.modules() if isinstance(layer, Adjustable) for p in layer.parameters()]
    groups = [
        {"params": matrices, "lr": rate},
        {"params": unfrozen("bias_table"), "lr": 5 * rate},
        {"params": unfrozen(".cpsa.attn."), "lr": cpsa_rate * rate},
        {"params": unfrozen(".cpsa.norm1."), "lr": 10 * rate},
    ]
    return torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
