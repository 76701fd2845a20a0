"""The model families. Importing them registers their entry points with timm."""

from .cat import CAT
from .vit import ClassicViT

__all__ = ["CAT", "ClassicViT"]
