"""From a name, a folder or a file to a model. The families enter their classes here, so this imports none of them."""

from .variants import ARCHITECTURES

__all__ = ["ARCHITECTURES"]
