"""Gets the weights that a timm pretrained cfg points to, ranking the sources as timm does."""

import http.client
from pathlib import Path
from typing import Any

from huggingface_hub.errors import EntryNotFoundError
from timm.models import list_pretrained
from timm.models._hub import download_cached_file, download_from_hf

from . import official
from .checkpoint import Checkpoint, CheckpointError
from .read import read_checkpoint, unwrap

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")


def _file_in_folder(folder: Path) -> Path:
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return folder / name
    others = [path for suffix in (".safetensors", ".pth", ".pth.tar", ".bin") for path in folder.glob(f"*{suffix}")]
    if len(others) != 1:
        raise CheckpointError(f"{folder}: the folder has no {WEIGHT_FILES[0]}")
    return others[0]


def _file_on_hub(cfg: dict[str, Any], cache_dir: Any) -> str:
    if cfg.get("hf_hub_filename"):
        return download_from_hf(cfg["hf_hub_id"], cfg["hf_hub_filename"], cache_dir)
    try:
        return download_from_hf(cfg["hf_hub_id"], WEIGHT_FILES[0], cache_dir)
    except EntryNotFoundError:
        return download_from_hf(cfg["hf_hub_id"], WEIGHT_FILES[1], cache_dir)


def _read_url(url: Any, cache_dir: Any) -> Checkpoint:
    path = None
    try:
        path = download_cached_file(url, check_hash=False, progress=True, cache_dir=cache_dir)
        return read_checkpoint(path)
    except (OSError, http.client.HTTPException, CheckpointError) as error:
        if path:
            Path(path).unlink()  # A cached error page would fail every later attempt.
        working = [name for name in list_pretrained("cat_*") if not name.endswith(".official_in1k")]
        raise CheckpointError(
            f"Could not get the weights from {url} ({error}). Look for the authors' files at {official.RELEASES}, and "
            "load one with timm_cat.load_model(path) or "
            "timm.create_model(name, pretrained=True, pretrained_cfg_overlay=dict(file=path)). "
            f"These tags load from the Hugging Face Hub: {', '.join(working)}"
        ) from error


def fetch(cfg: dict[str, Any], cache_dir: Any = None) -> Checkpoint:
    if cfg.get("source") == "hf-hub":
        return read_checkpoint(_file_on_hub(cfg, cache_dir))
    if cfg.get("source") == "local-dir":
        return read_checkpoint(_file_in_folder(Path(cfg["file"])))
    if cfg.get("state_dict"):
        return unwrap(cfg["state_dict"], "the state dict")
    if cfg.get("file"):
        return read_checkpoint(cfg["file"])
    if cfg.get("hf_hub_id"):
        return read_checkpoint(_file_on_hub(cfg, cache_dir))
    if cfg.get("url"):
        return _read_url(cfg["url"], cache_dir)
    raise RuntimeError(
        f"No pretrained weights exist for {cfg['architecture']}. Use `pretrained=False` to start at random."
    )
