import os

import torch

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Before any test imports ONNX Runtime.

# Triton reads this when it is imported, which importing timm can cause.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
