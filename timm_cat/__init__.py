"""CAT and the classic ViT for timm. Importing this package registers the models; the tools import on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from .layers import CPSA, IPSA
from .models import CAT, ClassicViT
from .weights.checkpoint import CheckpointError

if TYPE_CHECKING:
    from .engines.export import export_onnx
    from .engines.optimize import optimize
    from .hub.folder import save_model
    from .hub.upload import push_folder
    from .loading.load import load_model
    from .tasks.attention_maps import attention_maps
    from .tasks.embed import embed
    from .tasks.evaluate import evaluate
    from .tasks.finetuning.run import finetune
    from .tasks.fpn import fpn_backbone

_TOOLS = {
    "attention_maps": "tasks.attention_maps",
    "embed": "tasks.embed",
    "evaluate": "tasks.evaluate",
    "export_onnx": "engines.export",
    "finetune": "tasks.finetuning.run",
    "fpn_backbone": "tasks.fpn",
    "load_model": "loading.load",
    "optimize": "engines.optimize",
    "push_folder": "hub.upload",
    "save_model": "hub.folder",
}

__all__ = [
    "CAT",
    "CPSA",
    "IPSA",
    "CheckpointError",
    "ClassicViT",
    "attention_maps",
    "embed",
    "evaluate",
    "export_onnx",
    "finetune",
    "fpn_backbone",
    "load_model",
    "optimize",
    "push_folder",
    "save_model",
]


def __getattr__(name: str) -> Any:
    if name not in _TOOLS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_TOOLS[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_TOOLS})
