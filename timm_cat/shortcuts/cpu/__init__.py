"""Eager work on the CPU."""

from .route import Cpu

__all__ = ["Cpu"]
