"""Folders in the Hugging Face Hub's layout for timm models."""

from .folder import save_model
from .upload import push_folder

__all__ = ["push_folder", "save_model"]
