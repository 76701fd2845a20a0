"""Triton kernels for IPSA and CPSA, as custom operators. Triton is imported only when one is about to run."""

from .coverage import covers
from .ops import cpsa, ipsa

__all__ = ["covers", "cpsa", "ipsa"]
