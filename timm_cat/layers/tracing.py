"""Hides shape arithmetic from FX, whoever traces: timm's lists of exceptions do not reach torchvision's tracer."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from einops.layers import torch as einops_layers
from torch import Tensor
from torch.fx import Proxy

Arguments = ParamSpec("Arguments")


def fx_leaf(function: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    @wraps(function)
    def leaf(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Any:
        for value in args:
            if isinstance(value, Proxy):
                return value.tracer.create_proxy("call_function", leaf, args, kwargs)
        return function(*args, **kwargs)

    leaf.__prepare_scriptable__ = lambda: function  # type: ignore[attr-defined]
    return leaf


class Rearrange(einops_layers.Rearrange):
    def __call__(self, x: Any) -> Any:
        if not isinstance(x, Proxy):
            return super().__call__(x)
        tracer: Any = x.tracer
        path = tracer.path_of_module(self)
        return tracer.call_module(self, lambda x: tracer.create_proxy("call_module", path, (x,), {}), (x,), {})
