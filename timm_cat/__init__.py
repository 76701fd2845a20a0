"""CAT and the classic ViT for timm. Importing this package registers the models."""

from .fast import optimize
from .layers import CPSA, IPSA
from .loading import load_model
from .models import CAT, ClassicViT
from .weights.checkpoint import CheckpointError

__all__ = ["CAT", "CPSA", "IPSA", "CheckpointError", "ClassicViT", "load_model", "optimize"]
