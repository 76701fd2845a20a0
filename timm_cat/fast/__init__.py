"""Inference at full speed. Everything here works on a copy of a model, from outside."""

from .optimize import optimize

__all__ = ["optimize"]
