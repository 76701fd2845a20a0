"""Writes a config and a card for every pretrained tag: python -m timm_cat.hub.registry hub_configs"""

import argparse
from pathlib import Path

import timm

from ..loading import ARCHITECTURES
from ..loading.labels import imagenet_names
from .config import hub_config
from .folder import write_description


def write_hub_configs(root: Path) -> None:
    for name in timm.list_pretrained([f"{variant}.*" for variant in ARCHITECTURES]):
        cfg = timm.get_pretrained_cfg(name)
        model = timm.create_model(name, device="meta", num_classes=cfg and cfg.num_classes)
        model.pretrained_cfg["label_names"] = imagenet_names() if model.num_classes else None  # type: ignore
        write_description(hub_config(model), root / name, name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    write_hub_configs(parser.parse_args().folder)
