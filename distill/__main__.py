"""Distils a Swin into a CAT on unlabelled photos. Repeat a stopped command to resume it."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from timm_cat.tasks.devices import choose_device

from .run import DEFAULTS, distill


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m distill", description=__doc__)
    parser.add_argument("variant", choices=list(DEFAULTS))
    parser.add_argument("photos", type=Path, help="a folder, with or without subfolders")
    parser.add_argument("out", type=Path, help="gets VARIANT.safetensors, the correction, and VARIANT/, a Hub folder")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--steps", type=positive, help="batches to train on")
    parser.add_argument("--batch-size", type=positive)
    parser.add_argument("--rate", type=float, help="relative to each layer's inputs and outputs")
    parser.add_argument("--cpsa-rate", type=float, help="of CPSA's attention, relative to --rate")
    parser.add_argument("--first-stage", type=int, choices=[1, 2, 3, 4], help="earlier stages are not trained")
    parser.add_argument("--rank", type=int, choices=range(1, 97), metavar="1..96", help="for cat_small and cat_base")
    parser.add_argument("--held-out", type=positive, help="photos to keep out of training, and measure on")
    parser.add_argument("--survey-batches", type=positive, help="from which the start is fitted")
    parser.add_argument("--cache", type=Path, help="keeps the teacher's outputs for other runs, at 0.2 MB a crop")
    parser.add_argument("--device", help="by default a GPU, if there is one")
    args = {key: value for key, value in vars(parser.parse_args(argv)).items() if value is not None}
    if "rank" in args and DEFAULTS[args["variant"]].rank is None:
        parser.error(f"{args['variant']} has no --rank: its matrices train whole")
    photos, out, cache, device = (args.pop(key, None) for key in ("photos", "out", "cache", "device"))
    try:
        distill(replace(DEFAULTS[args["variant"]], **args), photos, out, choose_device(device), cache)
    except (ValueError, OSError) as error:
        sys.exit(f"distill: {error}")


if __name__ == "__main__":
    main()
