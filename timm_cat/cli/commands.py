"""What each command does with its arguments, and what it prints."""

import json
import sys
import warnings
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.utils import validate_repo_id
from PIL import Image
from tqdm import tqdm

from .. import attention_picture, images
from ..export import export_onnx
from ..files import refuse_to_overwrite, staged
from ..hub import push_folder, save_model
from ..hub.folder import check_target
from ..loading import load_model
from ..predict import Prediction, predict


def _printable(text: object) -> str:
    """File and class names must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def complain(message: str) -> None:
    tqdm.write(f"timm-cat: {_printable(' '.join(filter(None, message.splitlines())))}", file=sys.stderr)


def _load(source: str, architecture: str | None, args: Namespace) -> Any:
    stated = {key: getattr(args, key) for key in ("crop_pct", "crop_mode", "interpolation")}
    for key, values in (("img_size", args.img_size), ("mean", args.mean), ("std", args.std)):
        stated[key] = values[0] if values and len(values) == 1 else values
    overrides = stated | args.model_kwargs
    model = load_model(source, model=architecture, labels=args.labels, use_ema=not args.no_ema, **overrides)
    if getattr(args, "license", None):
        model.pretrained_cfg["license"] = args.license
    return model


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"--device {name} cannot be used: {error}") from error


def _as_json(item: Prediction, first: bool, last: bool) -> str:
    """One line of a list that is printed as it grows."""
    result = {"error": item.error} if item.error else {"predictions": item.top}
    return ("[" if first else " ") + json.dumps({"file": str(item.path), **result}) + ("]" if last else ",")


def _as_text(item: Prediction) -> str:
    lines = [f"{entry['probability']:8.1%}  {_printable(entry['label'])}" for entry in item.top]
    return "\n".join([_printable(item.path), *lines])


def _check_picture(target: Path, paths: list[Path], force: bool) -> None:
    if target.suffix.lower() != ".png":
        raise ValueError(f"--attention writes a PNG, so name it *.png, not {target}")
    if len(paths) > attention_picture.MAX_IMAGES:
        raise ValueError(f"--attention draws at most {attention_picture.MAX_IMAGES} images, got {len(paths)}")
    if not force:
        refuse_to_overwrite(target)


def _predict(args: Namespace) -> int:
    found = {path: list(images.images_in(path)) if path.is_dir() else [path] for path in args.paths}
    empty = [path for path in found if not found[path]]
    for folder in empty:
        complain(f"{folder}: the folder holds no images")
    paths = [path for group in found.values() for path in group]
    if not paths:
        return 1
    if args.attention:
        _check_picture(args.attention, paths, args.force)
    device = _device(args.device)
    model = (
        _load(args.checkpoint, args.model, args) if args.checkpoint else _load(args.model or "cat_small", None, args)
    )
    Image.MAX_IMAGE_PIXELS = images.MAX_PIXELS // 2  # Pillow refuses at twice this, and warns above it.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)

    failed, drawn = bool(empty), []
    predictions = predict(model.to(device), paths, args.top_k, args.batch_size, args.precision)
    progress = tqdm(
        predictions, total=len(paths), unit="image", leave=False, disable=len(paths) <= args.batch_size or None
    )
    for index, item in enumerate(progress):
        if item.error:
            failed = True
            complain(f"{item.path}: {item.error}")
        elif args.attention:
            drawn.append((item.pixels, f"{item.top[0]['probability']:.0%} {_printable(item.top[0]['label'])}"))
        if args.json:
            tqdm.write(_as_json(item, first=index == 0, last=index == len(paths) - 1))
        elif not item.error:
            tqdm.write(_as_text(item))
    sys.stdout.flush()
    if drawn:
        with staged(args.attention) as new:
            attention_picture.draw_attention(model, drawn).save(new)
            new.replace(args.attention)
    return int(failed)


def _convert(args: Namespace) -> int:
    if args.push:
        validate_repo_id(args.push)
    elif args.public:
        raise ValueError("--public needs --push REPO")
    check_target(args.out, args.force)
    save_model(_load(args.source, args.model, args), args.out, args.force, args.push)
    print(f"Wrote {_printable(args.out)}; loaded back, it gives the same outputs.", flush=True)
    if args.push:
        try:
            print(f"Pushed to {push_folder(args.out, args.push, args.public, args.force)}")
        except Exception as error:
            denied = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
            advice = " Log in with a write token: hf auth login." if denied else ""
            raise RuntimeError(f"{args.out} is complete, but was not pushed to {args.push}.{advice} {error}") from error
    return 0


def _export(args: Namespace) -> int:
    if not args.force:
        refuse_to_overwrite(args.out)
    model = _load(args.source, args.model, args)
    print("timm-cat: tracing the model, which can take a minute or two ...", file=sys.stderr, flush=True)
    export_onnx(model, args.out, args.precision, args.force)
    print(f"Wrote {_printable(args.out)}; ONNX Runtime agrees with PyTorch on it.")
    return 0


COMMANDS = {"predict": _predict, "convert": _convert, "export": _export}
