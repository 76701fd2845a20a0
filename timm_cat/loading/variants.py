"""The registered models, and what a name says."""

from typing import Any

from timm.models import PretrainedCfg, get_pretrained_cfg, parse_model_name, split_model_name_tag

from ..layers.options import check_choice, pair
from ..weights.checkpoint import Facts, blaming
from ..weights.description import architectural

ARCHITECTURES: dict[str, dict[str, Any]] = {}
CLASSES: dict[str, Any] = {}
# A file that does not state its preprocessing gets these tags', whichever tag is the default.
_UNSTATED_TAGS = {
    "cat_tiny": "official_in1k",
    "cat_small": "swin_in1k",
    "cat_base": "swin_in1k",
    "vit_classic_tiny_patch16_224": "augreg_in21k_ft_in1k",
    "vit_classic_small_patch16_224": "augreg_in21k_ft_in1k",
    "vit_classic_base_patch16_224": "augreg2_in21k_ft_in1k",
}


def register_variants(cls: Any, architectures: dict[str, dict[str, Any]]) -> None:
    ARCHITECTURES.update(architectures)
    CLASSES.update(dict.fromkeys(architectures, cls))


def is_name(text: str) -> bool:
    return text.startswith(("hf-hub:", "hf_hub:", "local-dir:")) or split_model_name_tag(text)[0] in ARCHITECTURES


def is_folder(cfg: dict[str, Any]) -> bool:
    return cfg.get("source") in ("hf-hub", "local-dir")


def read_name(name: str, cache_dir: Any = None, for_file: bool = False) -> Facts:
    """Any name that `timm.create_model` takes. `for_file` is for a name that only lends a file its settings."""
    if not is_name(name):
        raise ValueError(f"{name!r} is not one of timm-cat's models: {', '.join(ARCHITECTURES)}")
    scheme, location = parse_model_name(name)
    if scheme:
        from ..weights.sources import read_config  # It needs timm's private helpers, which building a model does not.

        with blaming(f"{location}/config.json"):
            facts = read_config(scheme, location, cache_dir)
            check_choice("architecture", facts.variant, list(ARCHITECTURES))
            return Facts(facts.variant, architectural(facts.args), PretrainedCfg(**facts.cfg).to_dict())
    variant, tag = split_model_name_tag(name)
    if for_file and not tag:
        name = f"{variant}.{_UNSTATED_TAGS.get(variant, 'untrained')}"
    cfg: Any = get_pretrained_cfg(name, allow_unregistered=False)
    return Facts(variant, {}, cfg.to_dict())


def nearest_variant(family: str, args: dict[str, Any]) -> str:
    """Any variant can build any architecture of its family; the closest makes the truest name."""

    def likeness(variant: str) -> list[bool]:
        known: dict[str, Any] = {"pos_embed": "learn", "patch_size": 4} | ARCHITECTURES[variant]
        return [
            known["pos_embed"] == args["pos_embed"],
            pair("patch_size", known["patch_size"]) == pair("patch_size", args["patch_size"]),
            known["embed_dim"] == args["embed_dim"],
            list(known.get("depths", ())) == list(args.get("depths", ())),
        ]

    return max((variant for variant in ARCHITECTURES if variant.startswith(family)), key=likeness)
