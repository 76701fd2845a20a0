import os

import torch

# Triton reads this when it is imported, which importing timm can cause.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
