"""Compiles each kernel as it would be launched, for a GPU that need not be here: compile_kernels.py CAPABILITY DTYPE"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from timm_cat.kernels import cpsa_triton, ipsa_triton


def compile_only(kernel, *args, run=triton.JITFunction.run, **kwargs):
    compiled = run(kernel, *args, **kwargs | {"warmup": True})
    assert compiled.asm["cubin"] and "mma" in compiled.asm["ptx"]
    print(kernel.fn.__module__, kernel.fn.__name__, compiled.metadata.shared)


if __name__ == "__main__":
    target, dtype = GPUTarget("cuda", int(sys.argv[1]), 32), getattr(torch, sys.argv[2])
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only

    # Triton turns an argument of 1 into a constant, which makes other code.
    for size in [(2, 56, 56), (1, 1, 1)] if dtype == torch.bfloat16 else [(2, 56, 56)]:
        x = torch.zeros(*size, 96, dtype=dtype)
        ipsa = x.new_zeros(*size, 288), x.new_zeros(288), x.new_zeros(3, 49, 49)
        cpsa = x, *(2 * [x.new_zeros(49, 49), x.new_zeros(49)])
        for module, inputs in ((ipsa_triton, ipsa), (cpsa_triton, cpsa)):
            module.backward(module.forward(*inputs, p=7, q=7), *inputs, p=7, q=7)
