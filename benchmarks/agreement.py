"""How often int8 and float16 give float32's answer: python -m benchmarks.agreement FOLDER SOURCE..."""

import argparse
import copy
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor

from timm_cat import load_model, optimize
from timm_cat.weights.preprocessing import data_config

CALIBRATION_IMAGES = 32
FLOAT16_IMAGES = 200  # Few processors are fast at it.


def _answers(model: Any, images: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(dim=1) for batch in images.split(8)])


def _share(a: Tensor, b: Tensor) -> str:
    return f"{100 * (a == b).double().mean():.2f}"


@torch.no_grad()
def measure(source: str, folder: Path, class_map: str | None, float16: bool) -> list[str]:
    model = load_model(source)
    transform = timm.data.create_transform(**data_config(model))
    dataset = timm.data.ImageDataset(str(folder), class_map=class_map, transform=transform)
    # Shuffled, so that the first images span the classes.
    loader = torch.utils.data.DataLoader(dataset, len(dataset), True, generator=torch.Generator().manual_seed(0))
    images, labels = next(iter(loader))
    expected = _answers(model, images)
    cells = [source, _share(expected, labels)]
    for calibration in (None, [images[:CALIBRATION_IMAGES]]):
        answers = _answers(optimize(model, images[:1], "int8", calibration), images)
        cells.append(f"{_share(answers, labels)} / {_share(answers, expected)}")
    if not float16:
        return [*cells, ""]
    halves = _answers(copy.deepcopy(model).half(), images[:FLOAT16_IMAGES].half())
    return [*cells, _share(halves, expected[:FLOAT16_IMAGES])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="images, in a subfolder for each class")
    parser.add_argument("sources", nargs="+", help="anything that load_model takes")
    parser.add_argument("--class-map", help="as for timm's validate.py")
    parser.add_argument("--float16", action="store_true", help=f"also run {FLOAT16_IMAGES} images eagerly in float16")
    args = parser.parse_args()
    print("| | float32 top-1 | int8 top-1 / agreement | Calibrated | float16 agreement |\n" + "| --- " * 5 + "|")
    for source in args.sources:
        print(f"| {' | '.join(measure(source, args.folder, args.class_map, args.float16))} |", flush=True)


if __name__ == "__main__":
    main()
