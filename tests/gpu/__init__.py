"""With a GPU these run on it. Without one the kernels run under Triton's interpreter, and the rest is skipped."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
# The interpreter gets bfloat16 wrong.
DTYPES = [torch.float32, torch.float16, torch.bfloat16] if HAS_GPU else [torch.float32, torch.float16]
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
