"""All eager speed work. Each entry returns None where the plain modules must run."""

from .blocks import run_block
from .class_token import know_vit_block, run_for_class_token

__all__ = ["know_vit_block", "run_block", "run_for_class_token"]
