"""The CPU benchmark: python -m benchmarks.cpu --authors CHECKOUT --photos FOLDER [--suites ...] [--write]"""

import argparse
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timm
import torch

from timm_cat.tasks.devices import mixed_precision

from . import peers, report
from .harness import Contender, Result, inference, kept_for_backward, peak_memory, race, sizes, training_step
from .optimized import optimized, other_sizes

CATS = ("cat_tiny", "cat_small", "cat_base")
VITS = tuple(f"vit_classic_{size}_patch16_224" for size in ("tiny", "small", "base"))


def _images(batch: int, height: int = 224, width: int = 224) -> torch.Tensor:
    return torch.randn(batch, 3, height, width, generator=torch.Generator().manual_seed(0))


def _work(kind: str, name: str, images: torch.Tensor) -> str:
    return f"{kind}: {name.removesuffix('_patch16_224')}, {images.shape[2]}×{images.shape[3]}, batch {len(images)}"


def _modes(images: torch.Tensor) -> dict[str, tuple[torch.dtype, torch.dtype | None]]:
    """The weights' type and autocast's. 16 bits are timed only where the processor has them."""
    modes: Any = {"float32": (torch.float32, None)}
    if mixed_precision(images.device):
        modes |= {"bfloat16": (torch.bfloat16, None), "autocast": (torch.float32, torch.bfloat16)}
    return modes


def _race_inference(
    name: str, models: dict[str, Any], images: torch.Tensor, seconds: float, unlike: str
) -> Iterator[Result]:
    """The contender named `unlike` has other weights."""
    for mode, (dtype, autocast) in _modes(images).items():
        precision = "float32" if mode == "float32" else "bfloat16"
        contenders = {
            label: Contender(
                inference(copy.deepcopy(model).to(dtype), images.to(dtype), autocast),
                None if label == unlike else precision,
            )
            for label, model in models.items()
        }
        yield from race(_work(f"Inference, {mode}", name, images), contenders, len(images), seconds)


def _race_training(name: str, models: dict[str, Any], images: torch.Tensor, seconds: float) -> Iterator[Result]:
    for mode, (dtype, autocast) in _modes(images).items():
        if dtype == torch.float32:  # Drop path makes the steps random; the golden tests compare gradients.
            steps = {label: Contender(training_step(model, images, autocast), None) for label, model in models.items()}
            yield from race(_work(f"Training step, {mode}", name, images), steps, len(images), seconds)


def eager(checkout: Path, seconds: float) -> Iterator[Result]:
    cases = [(name, _images(batch)) for name in CATS for batch in (1, 16)]
    cases += [
        ("cat_small", _images(*shape))
        for shape in ((1, 32, 32), (19, 64, 64), (1, 97, 130), (3, 300, 451), (1, 896, 1344))
    ]
    for name, images in cases:
        is_classifier = images.shape[2] == 224
        peer = (peers.authors_classifier if is_classifier else peers.authors_backbone)(checkout, name)
        models = {"authors": peer, "timm-cat": peers.our_cat(peer, name)}
        if is_classifier and name == "cat_small":
            models[peers.SWIN] = peers.swin()
        yield from _race_inference(name, models, images, seconds, unlike=peers.SWIN)


def training(checkout: Path, seconds: float) -> Iterator[Result]:
    images = _images(8)
    for name in CATS:
        peer = peers.authors_classifier(checkout, name, drop_path_rate=0.2)
        models = {"authors": peer, "timm-cat": peers.our_cat(peer, name, drop_path_rate=0.2)}
        if name == "cat_small":
            models[peers.SWIN] = peers.swin(drop_path_rate=0.2)
        yield from _race_training(name, models, images, seconds)
        for mode, autocast in (("float32", None), ("autocast", torch.bfloat16)) if name == "cat_small" else ():
            kept = {label: kept_for_backward(model.train(), images, autocast) for label, model in models.items()}
            yield from sizes(_work(f"Kept for backward, {mode}", name, images), kept, "MiB/image")


def _dense_run(checkout: Path | None, height: int, width: int) -> Callable[[], Any]:
    if checkout:
        model = peers.authors_backbone(checkout, "cat_small")
    else:
        model = timm.create_model("cat_small", features_only=True, stage_norms=True).eval()
    return inference(model, _images(1, height, width))


def memory(checkout: Path, seconds: float) -> Iterator[Result]:
    peaks = {
        label: peak_memory(_dense_run, path, 896, 1344) for label, path in (("authors", checkout), ("timm-cat", None))
    }
    yield from sizes("Peak memory: cat_small, 896×1344, batch 1", peaks)
    for side in (1024, 2048):
        yield from sizes(
            f"Peak memory: cat_small, {side}×{side}, batch 1", {"timm-cat": peak_memory(_dense_run, None, side, side)}
        )


def vits(checkout: Path, seconds: float) -> Iterator[Result]:
    for name in VITS:
        peer, timms, ours = peers.vit_peers(name)
        models = {"vit-pytorch": peer, "timm's ViT": timms, "timm-cat": ours}
        for images in (_images(1), _images(16)):
            yield from _race_inference(name, models, images, seconds, unlike="timm's ViT")
        if "base" not in name:
            yield from _race_training(name, models, _images(8), seconds)


SUITES: dict[str, Any] = {suite.__name__: suite for suite in (eager, optimized, other_sizes, training, memory, vits)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--authors", type=Path, required=True, help="a checkout of linhezheng19/CAT")
    parser.add_argument("--photos", type=Path, help="on which the optimized suite calibrates and compares")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--seconds", type=float, default=5, help="the least time to spend on one row")
    parser.add_argument("--write", action="store_true", help="update the suites' tables, and the chart, in docs/")
    args = parser.parse_args()
    if "optimized" in args.suites and not args.photos:
        parser.error("the optimized suite needs --photos")
    for suite in args.suites:
        results = list(SUITES[suite](args.authors, args.seconds, *([args.photos] if suite == "optimized" else [])))
        print(report.table(results))
        if args.write:
            report.write_table(suite, results)
            if suite == "optimized":
                report.write_chart([result for result in results if result.work.endswith("batch 1")])


if __name__ == "__main__":
    main()
