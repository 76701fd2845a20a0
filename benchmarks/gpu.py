"""The GPU benchmark, in bfloat16: python -m benchmarks.gpu [--authors CHECKOUT] [--count]"""

import argparse
import copy
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from timm_cat import optimize

from . import peers, report
from .counting import Work, as_on_cuda, count_work
from .harness import MIB, Contender, Result, inference, race, sizes, training_step
from .peers import SWIN

# The target's batch comes first, so that it is the last to lose its compiled contenders.
SHAPES = ((128, 224, 224), (256, 224, 224), (1, 224, 224), (1, 896, 1344))
TINY_SHAPES = ((2, 32, 32),)
TINY_CAT = {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1)}


class _Pooled(nn.Module):
    """A dense backbone with a classifier's kind of output, so that one training step serves both."""

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([level.mean(dim=(2, 3)) for level in self.backbone(x)], dim=1)


def _models(checkout: Path | None, size: tuple[int, ...], args: dict[str, Any]) -> dict[str, nn.Module]:
    """All but Swin-T hold the same dense random weights."""
    is_dense = size != (224, 224)
    models = {}
    if checkout:
        build: Any = peers.authors_backbone if is_dense else peers.authors_classifier
        source = models["authors"] = build(checkout, "cat_small", **args)
    else:
        source = peers.dense_random(timm.create_model("cat_small", **args))
    for label, use_kernels in (("timm-cat", False), ("timm-cat with kernels", True)):
        features = {"features_only": True, "stage_norms": True} if is_dense else {}
        models[label] = peers.our_cat(source, "cat_small", use_kernels=use_kernels, **args | features)
    models = {label: _Pooled(model) if is_dense else model for label, model in models.items()}
    return models | {SWIN: peers.swin(img_size=size)}


def _peak_mib(run: Callable[[], Any]) -> float:
    """Above what stays allocated between steps: weights, optimizer state and the input."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / MIB


def _contenders(models: dict[str, nn.Module], images: Tensor, training: bool, deadline: float) -> dict[str, Contender]:
    def enter(model: Any, checked: bool) -> Contender:
        if training:  # Drop path makes the steps random; the GPU tests compare gradients.
            contender = Contender(training_step(model, images, torch.bfloat16), None)
        else:
            contender = Contender(inference(model, images.bfloat16()), "bfloat16" if checked else None)
        contender.run()  # Compiles now, while the deadline is watched.
        return contender

    def on_device(model: nn.Module) -> nn.Module:
        return copy.deepcopy(model).to(images.device, torch.float32 if training else torch.bfloat16).eval()

    contenders = {}
    for label, model in models.items():
        if label in ("authors", "timm-cat with kernels") or (label == SWIN and images.is_cuda):
            if time.monotonic() > deadline:
                print(f"Out of time for compiling: '{label}, compiled' is left out of this row", file=sys.stderr)
            elif training or label != "timm-cat with kernels" or images.is_cpu:
                compiled = torch.compile(on_device(model), backend="inductor" if images.is_cuda else "eager")
                contenders[f"{label}, compiled"] = enter(compiled, label != SWIN)
            else:
                contenders["timm-cat, optimize"] = enter(optimize(on_device(model), images, "bfloat16"), True)
        contenders[label] = enter(on_device(model), label != SWIN)
    return contenders


def _work(training: bool, batch: int, size: list[int]) -> str:
    return f"{'Training step' if training else 'Inference'}: {size[0]}×{size[1]}, batch {batch}"


def measure(checkout: Path | None, seconds: float, compile_minutes: float) -> Iterator[Result]:
    on_gpu = torch.cuda.is_available()
    deadline = time.monotonic() + 60 * compile_minutes
    for batch, *size in SHAPES if on_gpu else TINY_SHAPES:
        models = _models(checkout, tuple(size), {} if on_gpu else TINY_CAT)
        images = torch.randn(batch, 3, *size, device="cuda" if on_gpu else "cpu")
        for training in (False, True):
            torch.compiler.reset()
            work = _work(training, batch, size)
            contenders = _contenders(models, images, training, deadline)
            yield from race(work, contenders, batch, seconds)
            if on_gpu:
                yield from sizes(work, {label: _peak_mib(each.run) for label, each in contenders.items()}, "peak MiB")


def count_step(model: nn.Module, shape: tuple[int, ...], training: bool) -> Work:
    """Inference in bfloat16, or forward and backward under autocast."""
    model = copy.deepcopy(model).to(torch.float32 if training else torch.bfloat16).train(training)

    def step() -> None:
        with torch.set_grad_enabled(training), torch.autocast("cpu", torch.bfloat16, enabled=training):
            output = model(images)
        if training:
            torch.autograd.grad(output.float().sum(), list(model.parameters()), allow_unused=True)

    with as_on_cuda():
        images = torch.empty(shape, dtype=torch.float32 if training else torch.bfloat16)
        return count_work(step)


def count(checkout: Path | None) -> Iterator[Result]:
    for batch, *size in SHAPES[0], *SHAPES[2:]:
        models = _models(checkout, tuple(size), {})
        del models["timm-cat with kernels"], models[SWIN]
        for training in (False, True):
            work = _work(training, batch, size)
            counts = {label: count_step(model, (batch, 3, *size), training) for label, model in models.items()}
            yield from sizes(work, {label: each.bytes / MIB for label, each in counts.items()}, "MiB moved")
            yield from sizes(work, {label: each.launches for label, each in counts.items()}, "launches")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--authors", type=Path, help="a checkout of linhezheng19/CAT, to compare with")
    parser.add_argument("--seconds", type=float, default=2, help="the least time to spend on one row")
    parser.add_argument("--compile-minutes", type=float, default=4, help="start no compilation after this long")
    parser.add_argument("--count", action="store_true", help="count bytes and launches, which needs no GPU")
    args = parser.parse_args()
    if args.count:
        print(report.table(list(count(args.authors))))
        return
    print(
        torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU: a trial run, whose figures mean nothing"
    )
    print(report.table(list(measure(args.authors, args.seconds, args.compile_minutes))))


if __name__ == "__main__":
    main()
