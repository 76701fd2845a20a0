"""On CUDA: the Triton kernels and `torch.compile`, each only where it works and helps."""

import logging
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..models.cat import Block

_ROUNDS = 5
_LEAST_GAIN = 1.03  # Less than this is noise in so short a timing.


def seconds(run: Callable[[Tensor], Any], examples: list[Tensor]) -> float:
    """The best of a few rounds. The first one also checks and compiles the kernels."""
    times = []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        for example in examples:
            run(example)
        if examples[0].is_cuda:
            torch.cuda.synchronize(examples[0].device)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _choose_kernels(model: nn.Module, examples: list[Tensor]) -> None:
    """For IPSA, then for CPSA. A kernel that cannot run or fails its check is never launched, and so gains nothing."""
    blocks = [module for module in model.modules() if isinstance(module, Block)]
    for block in blocks:
        block.use_kernels = False
    best = seconds(model, examples) if blocks else 0.0
    for kind in dict.fromkeys(type(block.attn) for block in blocks):
        alike = [block for block in blocks if type(block.attn) is kind]
        for block in alike:
            block.use_kernels = True
        taken = seconds(model, examples)
        if taken * _LEAST_GAIN < best:
            best = taken
        else:
            for block in alike:
                block.use_kernels = False


def fastest(model: nn.Module, examples: list[Tensor]) -> Callable[[Tensor], Any]:
    _choose_kernels(model, examples)
    print("timm-cat: compiling the model; later runs reuse the result ...", file=sys.stderr, flush=True)
    try:
        compiled = torch.compile(model)
        return compiled if seconds(compiled, examples) < seconds(model, examples) else model
    except Exception as error:  # Without Triton or a C compiler, as on Windows, each layer of torch has its own.
        cause = str(error).strip().partition("\n")[0]
        logging.getLogger("timm_cat").warning("optimize is running the model eagerly, as it cannot compile: %s", cause)
        return model
