"""Whether a class's evidence peaks in its own photo, in 2×2 mosaics: python -m benchmarks.evidence FOLDER SOURCE..."""

import argparse
import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from timm_cat import load_model
from timm_cat.tasks.class_folders import read_classes
from timm_cat.tasks.evaluate import match_classes
from timm_cat.tasks.evidence import class_evidence
from timm_cat.tasks.images import Preprocessor


def make_mosaic(photos: Tensor, shrink: float = 0.5) -> Tensor:
    top_left, top_right, bottom_left, bottom_right = F.interpolate(
        photos, scale_factor=shrink, mode="bicubic", antialias=True
    )
    return torch.cat([torch.cat([top_left, top_right], 2), torch.cat([bottom_left, bottom_right], 2)], 1)


def peak_quarter(evidence: Tensor) -> int:
    """In the picture as it is drawn, since the middle row of an odd-sized map lies in two photos."""
    smooth = F.interpolate(evidence[None, None], scale_factor=16, mode="bicubic")[0, 0]
    row, column = divmod(int(smooth.argmax()), smooth.shape[1])
    return 2 * (2 * row >= smooth.shape[0]) + (2 * column >= smooth.shape[1])


def hits(source: str, folder: Path, mosaics: int, shrink: float) -> float:
    model, classes, rng = load_model(source), read_classes(folder), random.Random(0)
    indices, preprocess, right = match_classes(model, list(classes)), Preprocessor(model), 0
    for _ in range(mosaics):
        names = rng.sample(list(classes), 4)
        mosaic = make_mosaic(torch.stack([preprocess(rng.choice(classes[name])) for name in names]), shrink)
        right += sum(peak_quarter(class_evidence(model, mosaic, indices[n])) == at for at, n in enumerate(names))
    return right / (4 * mosaics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="images, in a subfolder for each class")
    parser.add_argument("sources", nargs="+", help="anything that load_model takes")
    parser.add_argument("--mosaics", type=int, default=50)
    parser.add_argument("--shrink", type=float, default=0.5, help="0.5 makes a mosaic of the model's input size")
    args = parser.parse_args()
    for source in args.sources:
        print(f"{source}: {hits(source, args.folder, args.mosaics, args.shrink):.1%}, where chance is 25%", flush=True)


if __name__ == "__main__":
    main()
