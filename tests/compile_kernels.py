"""Compiles each kernel as it would be launched, for an absent GPU: compile_kernels.py CAPABILITY DTYPE..."""

import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from timm_cat.shortcuts.triton import cpsa, ipsa


def spilled_bytes(compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"]), file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_only(kernel, *args, run=triton.JITFunction.run, **kwargs):
    compiled = run(kernel, *args, **kwargs | {"warmup": True})
    assert "mma" in compiled.asm["ptx"]
    print(kernel.fn.__module__, kernel.fn.__name__, compiled.metadata.shared, spilled_bytes(compiled), flush=True)


def pretend(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = compile_only


def compile_all(dtype, size, modules=(ipsa, cpsa)):
    x = torch.zeros(*size, 96, dtype=dtype)
    inputs = {
        ipsa: (x.new_zeros(*size, 288), x.new_zeros(288), torch.zeros(3, 49, 49)),
        cpsa: (x, *(2 * [x.new_zeros(49, 49), x.new_zeros(49)])),
    }
    for module in modules:
        module.backward(module.forward(*inputs[module], p=7, q=7), *inputs[module], p=7, q=7)


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    for name in sys.argv[2:]:
        compile_all(getattr(torch, name), (2, 56, 56))
        if name == "bfloat16" and sys.argv[1] == "90":  # Triton turns an argument of 1 into a constant.
            compile_all(torch.bfloat16, (1, 1, 1))
