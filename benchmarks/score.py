"""Top-1 on the score set of docs/models.md: python -m benchmarks.score ILSVRC2012_VAL_SET NAME..."""

import argparse
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from timm_cat import optimize


def _answers(model: Any, transform: Any, paths: list[Path]) -> Tensor:
    batches = [paths[start : start + 4] for start in range(0, len(paths), 4)]
    images = (torch.stack([transform(Image.open(path).convert("RGB")) for path in batch]) for batch in batches)
    return torch.cat([model(batch).argmax(dim=1) for batch in tqdm(images, total=len(batches), leave=False)])


def _percent(hits: Tensor) -> float:
    return 100 * float(hits.double().mean())


@torch.no_grad()
def measure(name: str, folder: Path, int8_images: int) -> None:
    rows = [line.split(",") for line in (folder / "dataset.txt").read_text().splitlines()]
    paths, labels = [folder / path for path, _ in rows], torch.tensor([int(label) for _, label in rows])
    model = timm.create_model(name, pretrained=True).eval()
    # The images are already cropped and scaled.
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "crop_mode": "squash"}
    transform = timm.data.create_transform(**config)
    answers = _answers(model, transform, paths)
    score = _percent(answers == labels)
    print(f"{name}: {score:.1f} ± {(score * (100 - score) / len(paths)) ** 0.5:.1f} on {len(paths)} images", flush=True)
    if int8_images:
        fast = optimize(model, torch.zeros(1, *config["input_size"]), "int8")
        rounded = _answers(fast, transform, paths[:int8_images])
        answers, labels = answers[:int8_images], labels[:int8_images]
        print(
            f"On the first {len(rounded)}: float32 {_percent(answers == labels):.1f}, "
            f"int8 {_percent(rounded == labels):.1f}, agreement {_percent(rounded == answers):.1f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with dataset.txt, which has a path and a class on each line")
    parser.add_argument("names", nargs="+", help="anything that timm.create_model takes")
    parser.add_argument("--int8", type=int, default=0, metavar="N", help="also run optimize's int8 on N images")
    args = parser.parse_args()
    for name in args.names:
        measure(name, args.folder, args.int8)


if __name__ == "__main__":
    main()
