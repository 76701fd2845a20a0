"""Triton kernels for IPSA and CPSA, as custom operators. Triton is imported only when one is about to run."""

from .coverage import covers
from .route import Kernels

__all__ = ["Kernels", "covers"]
