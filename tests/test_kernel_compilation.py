import pytest

from .support import python

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # The most that one block can have.


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles(capability, dtype, tmp_path):
    pytest.importorskip("triton")
    env = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    kernels = [
        line.split() for line in python("-m", "tests.compile_kernels", capability, dtype, env=env).stdout.splitlines()
    ]
    assert len({(module, name) for module, name, _ in kernels}) == 5
    assert max(int(shared) for *_, shared in kernels) <= SHARED_MEMORY[capability]
