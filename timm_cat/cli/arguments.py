"""The command line's arguments."""

import argparse
from importlib.metadata import version
from pathlib import Path

from timm.utils import ParseKwargs

from .. import export
from ..fast.agreement import TOLERANCES

_SOURCE = "a model name, a checkpoint file, a Hub folder, or hf-hub:OWNER/REPO"


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _add_shared(command: argparse.ArgumentParser) -> None:
    command.add_argument("--force", action="store_true", help="overwrite what exists")
    command.add_argument("--traceback", action="store_true", help="show where an error arose")
    add = command.add_argument_group("what the weights do not tell").add_argument
    add("--labels", metavar="PATH", help="a class map with one name on each line, or the training folder")
    add("--model-kwargs", nargs="+", default={}, action=ParseKwargs, metavar="KEY=VALUE", help="model arguments")
    add("--no-ema", action="store_true", help="take a training checkpoint's plain weights, not their EMA")
    add("--img-size", type=count, nargs="+", metavar="N", help="the input's side, or its height and width")
    add("--crop-pct", type=float, metavar="SHARE")
    add("--crop-mode", metavar="MODE", help="center, squash or border")
    add("--interpolation", metavar="NAME")
    add("--mean", type=float, nargs="+")
    add("--std", type=float, nargs="+")


def parser() -> argparse.ArgumentParser:
    main = argparse.ArgumentParser(prog="timm-cat", description="CAT and the classic ViT for timm.")
    main.add_argument("--version", action="version", version=version("timm-cat"))
    commands = main.add_subparsers(dest="command", required=True)

    predict = commands.add_parser("predict", help="classify photos")
    predict.add_argument("paths", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")
    predict.add_argument("--model", help=f"{_SOURCE} (default: cat_small, or what --checkpoint holds)")
    predict.add_argument("--checkpoint", metavar="PATH", help="a weight file or a Hub folder")
    predict.add_argument("--top-k", type=count, default=5, metavar="K", help="classes to show (default: 5)")
    predict.add_argument("--device", help="default: cuda where there is one, else cpu")
    predict.add_argument("--batch-size", type=count, default=16, metavar="N", help="default: 16")
    predict.add_argument("--precision", choices=TOLERANCES, help="run through optimize(), for large folders")
    predict.add_argument("--json", action="store_true", help="print one JSON list")
    predict.add_argument("--attention", type=Path, metavar="OUT.png", help="draw where the model looked")

    convert = commands.add_parser("convert", help="write a Hugging Face Hub folder")
    onnx = commands.add_parser("export", help="write an ONNX file")
    for command, out in ((convert, "OUT_DIR"), (onnx, "OUT.onnx")):
        command.add_argument("source", metavar="SOURCE", help=_SOURCE)
        command.add_argument("out", type=Path, metavar=out)
        command.add_argument("--model", help="the registered name of a checkpoint's architecture")
    convert.add_argument("--license", help="the weights' licence, by its Hub identifier, such as mit")
    convert.add_argument("--push", metavar="REPO", help="upload the folder to this Hub repository")
    convert.add_argument("--public", action="store_true", help="make a new repository public")
    onnx.add_argument("--precision", choices=export.PRECISIONS, default="float32")

    for command in (predict, convert, onnx):
        _add_shared(command)
    return main
