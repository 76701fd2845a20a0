"""Folders in the Hugging Face Hub's layout for timm models."""
