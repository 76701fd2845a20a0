import pytest

from .support import python

SHARED_MEMORY = {80: 166912, 86: 101376, 89: 101376, 90: 232448}  # The most that one block can have.
SPILLED = {"float32": 256, "float16": 32, "bfloat16": 32}  # Bytes for each thread, beside 1,020 in registers.


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [(80, "float16"), (86, "float32"), (86, "bfloat16"), (89, "float32"), (90, "bfloat16")],
)
def test_every_kernel_compiles_and_fits(capability, dtype, tmp_path):
    pytest.importorskip("triton")
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    kernels = [
        line.split() for line in python("-m", "tests.compile_kernels", capability, dtype, env=env).stdout.splitlines()
    ]
    assert len({(module, name) for module, name, *_ in kernels}) == 6
    for _, name, shared, spilled in kernels:
        assert int(shared) <= SHARED_MEMORY[capability] and int(spilled) <= SPILLED[dtype], (name, shared, spilled)
