"""The CUDA route with its attention in the kernels, which need no padding or regrouping."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..algebra import Branch, Normalise, Window, fold
from ..cuda import Cuda
from . import ops


class Kernels(Cuda):
    def launch(self, operator: Any, tensors: list[Tensor], window: Window) -> Tensor:
        return operator(tensors, *window)

    def ipsa(self, attn: Any, norm: Normalise) -> Branch:
        qkv, proj, bias = self.weights(attn.qkv), self.weights(attn.proj), attn.rel_pos.get_bias()[0]
        padding = qkv.weight.new_zeros(len(qkv.weight)) if qkv.bias is None else qkv.bias
        window = attn.window_size
        return lambda x: F.linear(self.launch(ops.ipsa, [F.linear(norm(x), *qkv), padding, bias], window), *proj)

    def across_windows(self, attn: Any) -> Branch:
        folded, window = [self.cast(tensor) for tensor in fold(attn)], attn.window_size
        return lambda x: self.launch(ops.cpsa, [x, *folded], window)
