"""Layers that know nothing of the models. IPSA and CPSA are meant for other networks too."""

from .cpsa import CPSA
from .ipsa import IPSA
from .positions import sincos_table

__all__ = ["CPSA", "IPSA", "sincos_table"]
