"""The command line's arguments."""

import argparse
from importlib.metadata import version
from pathlib import Path

from timm.utils import ParseKwargs

from ..engines import export
from ..engines.agreement import TOLERANCES

_SOURCE = "a model name, a checkpoint file, a Hub folder, or hf-hub:OWNER/REPO"


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _add_loading(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("what the weights do not tell").add_argument
    add("--labels", metavar="PATH", help="a text or JSON file of class names, or the training folder")
    add("--model-kwargs", nargs="+", default={}, action=ParseKwargs, metavar="KEY=VALUE", help="model arguments")
    add("--key", metavar="NAME", help="which model to take from a file that holds several")
    add("--ema", action=argparse.BooleanOptionalAction, help="take a run's EMA weights (default: once caught up)")
    add("--scores", choices=("softmax", "sigmoid"), help="sigmoid is for a multi-label model")
    add("--input-img-mode", metavar="MODE", help="read images as train.py does, such as RGB, or auto")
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
    predict.add_argument("--top-k", type=count, default=5, metavar="K", help="classes to show (default: 5)")
    predict.add_argument("--json", action="store_true", help="print one JSON list")
    predict.add_argument(
        "--evidence", "--attention", type=Path, metavar="OUT.png", help="draw the evidence for the top classes"
    )

    finetune = commands.add_parser("finetune", help="train a classifier on your photos")
    finetune.add_argument("data", type=Path, metavar="DATA", help="class folders, or train/ and validation/ with them")
    finetune.add_argument("out", type=Path, metavar="OUT", help="the Hub folder to write")
    finetune.add_argument("--model", help=f"the start: {_SOURCE} (default: cat_small)")
    finetune.add_argument("--epochs", type=count, metavar="N", help="default: 10, or fewer with few photos on a CPU")
    finetune.add_argument(
        "--img-size", type=count, metavar="N", help="the side to train at (default: by model and photos)"
    )
    finetune.add_argument("--seed", type=int, default=42, metavar="N", help="default: 42")

    evaluate = commands.add_parser("evaluate", help="score a model on class folders")
    evaluate.add_argument("source", metavar="MODEL", help=_SOURCE)
    evaluate.add_argument("data", type=Path, metavar="DATA", help="class folders, or a validation/ with them")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object, with every mistake")
    evaluate.add_argument("--report", type=Path, metavar="OUT.png", help="draw the confusions and the worst mistakes")

    embed = commands.add_parser("embed", help="write photos' pooled features")
    embed.add_argument("paths", nargs="+", type=Path, metavar="IMAGE_OR_FOLDER")
    embed.add_argument("out", type=Path, metavar="OUT.npz")

    for command in (predict, embed):
        command.add_argument("--model", help=f"{_SOURCE} (default: cat_small, or what --checkpoint holds)")
        command.add_argument("--checkpoint", metavar="PATH", help="a weight file or a Hub folder")
    for command in (predict, evaluate):
        command.add_argument("--precision", choices=TOLERANCES, help="run through optimize(), for large folders")
    for command in (predict, evaluate, embed):
        command.add_argument("--batch-size", type=count, default=16, metavar="N", help="default: 16")
    for command in (predict, evaluate, embed, finetune):
        command.add_argument("--device", help="default: cuda where there is one, else cpu")

    convert = commands.add_parser("convert", help="write a Hugging Face Hub folder")
    onnx = commands.add_parser("export", help="write an ONNX file")
    for command, out in ((convert, "OUT_DIR"), (onnx, "OUT.onnx")):
        command.add_argument("source", metavar="SOURCE", help=_SOURCE)
        command.add_argument("out", type=Path, metavar=out)
    for command in (convert, onnx, evaluate):
        command.add_argument("--model", help="the registered name of a checkpoint's architecture")
    convert.add_argument("--license", help="the weights' licence, by its Hub identifier, such as mit")
    convert.add_argument("--push", metavar="REPO", help="upload the folder to this Hub repository")
    convert.add_argument("--public", action="store_true", help="push to a public repository, or make a new one public")
    onnx.add_argument("--precision", choices=export.PRECISIONS, default="float32")

    for command in commands.choices.values():
        command.add_argument("--force", action="store_true", help="overwrite what exists")
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        if command is not finetune:
            _add_loading(command)
    return main
