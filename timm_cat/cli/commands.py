"""What each command does with its arguments."""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from huggingface_hub.utils import validate_repo_id
from PIL import Image
from tqdm import tqdm

from ..engines.export import export_onnx
from ..engines.extras import check_extra
from ..files import check_output_file, place, staged
from ..hub.card import check_licence
from ..hub.folder import check_target, save_model
from ..hub.upload import push_folder
from ..loading.load import load_model
from ..tasks import evidence_picture, images
from ..tasks.devices import choose_device
from ..tasks.embed import embed
from ..tasks.evaluate import evaluate_classes, read_labelled
from ..tasks.finetuning.run import finetune
from ..tasks.predict import predict
from ..tasks.report_picture import draw_report
from . import printing
from .printing import complain, printable


def _load(source: str, architecture: str | None, args: Namespace) -> Any:
    stated = {key: getattr(args, key) for key in ("crop_pct", "crop_mode", "interpolation", "scores", "input_img_mode")}
    for key, values in (("img_size", args.img_size), ("mean", args.mean), ("std", args.std)):
        stated[key] = values[0] if values and len(values) == 1 else values
    overrides = stated | args.model_kwargs
    model = load_model(source, model=architecture, labels=args.labels, use_ema=args.ema, key=args.key, **overrides)
    if getattr(args, "license", None):
        model.pretrained_cfg["license"] = args.license
    return model


def _load_for_photos(source: str | None, args: Namespace) -> Any:
    """With a `source`, --model is its architecture. Without one, --model is the source."""
    device = choose_device(args.device)
    if getattr(args, "precision", None) == "int8":
        check_extra("openvino")
    images.allow_large_photos()
    return (_load(source, args.model, args) if source else _load(args.model or "cat_small", None, args)).to(device)


def _find_images(given: list[Path]) -> tuple[list[str], bool]:
    """The files, and whether any folder had none."""
    found = {path: list(images.images_in(path)) if path.is_dir() else [str(path)] for path in given}
    empty = [path for path in found if not found[path]]
    for folder in empty:
        complain(f"{folder}: the folder holds no images")
    return [path for group in found.values() for path in group], bool(empty)


def _name_unreadable(unreadable: dict[str, str]) -> bool:
    for path, error in unreadable.items():
        complain(f"{path}: {error}")
    return bool(unreadable)


def _save_picture(picture: Image.Image, target: Path, force: bool) -> None:
    with staged(target) as new:
        picture.save(new)
        place(new, target, force)


def _predict(args: Namespace) -> int:
    paths, failed = _find_images(args.paths)
    if not paths:
        return 1
    if args.evidence:
        check_output_file(args.evidence, args.force, ".png")
        if len(paths) > evidence_picture.MAX_IMAGES:
            raise ValueError(f"--evidence draws at most {evidence_picture.MAX_IMAGES} images, got {len(paths)}")
    model, drawn = _load_for_photos(args.checkpoint, args), []
    for index, (photo, ranking) in enumerate(predict(model, paths, args.top_k, args.batch_size, args.precision)):
        if photo.error:
            failed = _name_unreadable({photo.path: photo.error})
        elif args.evidence and photo.pixels is not None:
            shown = ranking[: evidence_picture.CLASSES_SHOWN]
            drawn.append((photo.pixels, {e["index"]: f"{e['probability']:.0%} {printable(e['label'])}" for e in shown}))
        if args.json:
            tqdm.write(printing.prediction_as_json(photo, ranking, first=index == 0, last=index == len(paths) - 1))
        elif not photo.error:
            tqdm.write(printing.prediction_as_text(photo, ranking))
    sys.stdout.flush()
    if drawn:
        _save_picture(evidence_picture.draw_evidence(model, drawn), args.evidence, args.force)
    return int(failed)


def _finetune(args: Namespace) -> int:
    images.allow_large_photos()
    result = finetune(args.data, args.out, args.model, args.epochs, args.img_size, args.device, args.seed, args.force)
    print(f"Wrote {printable(args.out)}. {result.summary()}.")
    return 0


def _evaluate(args: Namespace) -> int:
    if args.report:
        check_output_file(args.report, args.force, ".png")
    classes = read_labelled(args.data)
    model = _load_for_photos(args.source, args)
    result = evaluate_classes(model, classes, args.batch_size, args.precision)
    failed = _name_unreadable(result.unreadable)
    (printing.print_evaluation_as_json if args.json else printing.print_evaluation)(result)
    if args.report:
        _save_picture(draw_report(model, result), args.report, args.force)
    return int(failed)


def _embed(args: Namespace) -> int:
    check_output_file(args.out, args.force, ".npz")
    paths, failed = _find_images(args.paths)
    if not paths:
        return 1
    unreadable = embed(_load_for_photos(args.checkpoint, args), paths, args.out, args.batch_size, args.force)
    failed |= _name_unreadable(unreadable)
    print(f"Wrote the features of {sum(path not in unreadable for path in paths):,} photos to {printable(args.out)}.")
    return int(failed)


def _convert(args: Namespace) -> int:
    if args.push:
        validate_repo_id(args.push)
    elif args.public:
        raise ValueError("--public needs --push REPO")
    if args.license:
        check_licence(args.license)
    check_target(args.out, args.force)
    save_model(_load(args.source, args.model, args), args.out, args.force, args.push)
    print(f"Wrote {printable(args.out)}; loaded back, it gives the same outputs.", flush=True)
    if args.push:
        try:
            print(f"Pushed to {push_folder(args.out, args.push, args.public, args.force)}")
        except Exception as error:
            denied = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
            advice = " Log in with a write token: hf auth login." if denied else ""
            raise RuntimeError(f"{args.out} is complete, but was not pushed to {args.push}.{advice} {error}") from error
    return 0


def _export(args: Namespace) -> int:
    check_output_file(args.out, args.force)
    check_extra("onnx")
    model = _load(args.source, args.model, args)
    print("timm-cat: tracing the model, which can take a minute or two ...", file=sys.stderr, flush=True)
    export_onnx(model, args.out, args.precision, args.force)
    print(f"Wrote {printable(args.out)}; ONNX Runtime agrees with PyTorch on it.")
    return 0


COMMANDS = {
    "predict": _predict,
    "finetune": _finetune,
    "evaluate": _evaluate,
    "embed": _embed,
    "convert": _convert,
    "export": _export,
}
