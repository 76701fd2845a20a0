"""CAT and the classic ViT for timm. Importing this package registers the models."""

from .attention_maps import attention_maps
from .export import export_onnx
from .fast import optimize
from .fpn import fpn_backbone
from .hub import push_folder, save_model
from .layers import CPSA, IPSA
from .loading import load_model
from .models import CAT, ClassicViT
from .weights.checkpoint import CheckpointError

__all__ = [
    "CAT",
    "CPSA",
    "IPSA",
    "CheckpointError",
    "ClassicViT",
    "attention_maps",
    "export_onnx",
    "fpn_backbone",
    "load_model",
    "optimize",
    "push_folder",
    "save_model",
]
