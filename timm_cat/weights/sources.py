"""Gets the weights that a timm pretrained cfg points to, ranking the sources as timm does."""

import http.client
import json
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub.errors import EntryNotFoundError
from timm.models import list_pretrained, load_model_config_from_hf
from timm.models._hub import download_cached_file, download_from_hf, load_model_config_from_path

from . import official
from .checkpoint import Checkpoint, CheckpointError, Facts, blaming
from .read import INDEX_SUFFIX, read_checkpoint, shard_names
from .unwrap import unwrap

WEIGHT_FILES = ("model.safetensors", "model.safetensors" + INDEX_SUFFIX, "pytorch_model.bin")


def read_config(scheme: str, location: str, cache_dir: Any) -> Facts:
    """A folder's `config.json`, as timm reads it."""
    if scheme == "local-dir":
        cfg, variant, args = load_model_config_from_path(location)
    else:
        cfg, variant, args = load_model_config_from_hf(location, cache_dir)
    return Facts(variant, args, cfg)


def file_in_folder(folder: Path) -> Path:
    for pattern in (*WEIGHT_FILES, "pytorch_model.pth", "model.pth", "*" + INDEX_SUFFIX):
        if found := sorted(folder.glob(pattern)):
            return found[0]
    others = [path for suffix in (".safetensors", ".pth", ".pth.tar", ".bin") for path in folder.glob(f"*{suffix}")]
    if len(others) != 1:
        advice = f". Name one of its files, such as {min(others).name}" if others else ""
        raise CheckpointError(f"{folder}: the folder has no {WEIGHT_FILES[0]}{advice}")
    return others[0]


def _file_on_hub(cfg: dict[str, Any], download: Callable[[str], str]) -> Path:
    *preferred, last = [cfg["hf_hub_filename"]] if cfg.get("hf_hub_filename") else WEIGHT_FILES
    for name in preferred:
        with suppress(EntryNotFoundError):
            path = Path(download(name))
            break
    else:
        path = Path(download(last))
    for shard in shard_names(path) if path.name.endswith(INDEX_SUFFIX) else ():
        download(shard)
    return path


def _read_folder(weights: Path, config: Path, **choices: Any) -> Checkpoint:
    """The config speaks for the folder. timm's reading of it misses only how transformers marks a multi-label head."""
    checkpoint = read_checkpoint(weights, **choices)
    with blaming(str(config)):
        is_multi_label = json.loads(config.read_bytes()).get("problem_type") == "multi_label_classification"
    checkpoint.description, checkpoint.trainer_args = Facts(args={"scores": "sigmoid"} if is_multi_label else {}), {}
    return checkpoint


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


def fetch(cfg: dict[str, Any], cache_dir: Any = None, **choices: Any) -> Checkpoint:
    """`choices` are those of `read_checkpoint`."""
    download = partial(download_from_hf, cfg.get("hf_hub_id", ""), cache_dir=cache_dir)
    if cfg.get("source") == "hf-hub":
        return _read_folder(_file_on_hub(cfg, download), Path(download("config.json")), **choices)
    if cfg.get("source") == "local-dir":
        return _read_folder(file_in_folder(Path(cfg["file"])), Path(cfg["file"], "config.json"), **choices)
    if cfg.get("state_dict"):
        return unwrap(cfg["state_dict"], "the state dict", **choices)
    if cfg.get("file"):
        return read_checkpoint(cfg["file"], **choices)
    if cfg.get("hf_hub_id"):
        return read_checkpoint(_file_on_hub(cfg, download), **choices)
    if cfg.get("url"):
        return _read_url(cfg["url"], cache_dir)
    raise RuntimeError(
        f"No pretrained weights exist for {cfg['architecture']}. Use `pretrained=False` to start at random."
    )
