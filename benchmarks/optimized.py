"""`optimize` beside exporting the model yourself. The weights are pretrained, as int8's choices depend on them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor

from timm_cat import optimize
from timm_cat.tasks.devices import mixed_precision
from timm_cat.tasks.images import images_in

from . import peers
from .engines import Run, peer_engines
from .harness import Contender, Result, inference, race

BATCH = 16
CALIBRATION_IMAGES, COMPARED_IMAGES = 32, 496
OTHER_SIZE = (256, 392)  # As many pixels as two images of 224, and padded in every stage.


def _photos(model: Any, folder: Path) -> Tensor:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    paths = sorted(images_in(folder))[: CALIBRATION_IMAGES + COMPARED_IMAGES]
    if len(paths) < CALIBRATION_IMAGES + COMPARED_IMAGES:
        raise SystemExit(f"--photos needs {CALIBRATION_IMAGES + COMPARED_IMAGES} photos, and {folder} has {len(paths)}")
    return torch.stack([transform(Image.open(path).convert("RGB")) for path in paths])


def _answers(run: Run, photos: Tensor) -> Tensor:
    return torch.cat([run(batch).argmax(1) for batch in photos.split(BATCH)])


def _tolerance(name: str) -> str | None:
    if "int8" in name:
        return "int8" if name.startswith("timm-cat") else None
    return "float32" if name.endswith("float32") else "bfloat16"


def _beside_peers(label: str, model: Any, peer: Any, folder: Path, seconds: float) -> Iterator[Result]:
    calibration, photos = _photos(model, folder).tensor_split([CALIBRATION_IMAGES])
    precisions = ["float32", *(["bfloat16"] if mixed_precision(photos.device) else []), "int8"]
    ours: dict[str, Run] = {f"timm-cat {name}": optimize(model, photos[:1], name) for name in precisions}
    ours["timm-cat int8, calibrated"] = optimize(model, photos[:1], "int8", [calibration])
    with tempfile.TemporaryDirectory() as scratch:
        engines = peer_engines(peer, calibration, BATCH, Path(scratch))
    expected = _answers(engines[BATCH]["OpenVINO float32"], photos)
    agreements = {
        name: float((_answers(run, photos) == expected).double().mean())
        for name, run in (engines[BATCH] | ours).items()
        if "int8" in name
    }
    for batch, theirs in engines.items():
        runs = {"PyTorch float32": peer} | theirs | ours
        contenders = {name: Contender(inference(run, photos[:batch]), _tolerance(name)) for name, run in runs.items()}
        for result in race(f"{label}, batch {batch}", contenders, batch, seconds):
            result.agreement = agreements.get(result.contender)
            yield result


def _cases(checkout: Path) -> Iterator[tuple[str, Any, Any]]:
    cat = timm.create_model("cat_small", pretrained=True).eval()
    yield "cat_small", cat, peers.authors_like(checkout, "cat_small", cat)
    vit: Any = timm.create_model("vit_classic_small_patch16_224", pretrained=True).eval()
    yield "ViT small", vit, timm.create_model(vit.pretrained_cfg["hf_hub_id"].removeprefix("timm/"), True).eval()


@torch.no_grad()
def optimized(checkout: Path, seconds: float, photos: Path) -> Iterator[Result]:
    for label, model, peer in _cases(checkout):
        yield from _beside_peers(label, model, peer, photos, 3 * seconds)


def other_sizes(checkout: Path, seconds: float) -> Iterator[Result]:
    example, other = torch.randn(1, 3, 224, 224), torch.randn(1, 3, *OTHER_SIZE)
    for label, model, _ in _cases(checkout):
        fast = optimize(model, example, "int8")
        once = inference(fast, example)
        contenders = {
            "The example's size": Contender(lambda once=once: (once(), once()), None),  # type: ignore[misc]
            "{}×{}".format(*OTHER_SIZE): Contender(inference(fast, other), None),
        }
        yield from race(f"{label}, int8, for each 224×224 pixels", contenders, 2, seconds)
