"""Timings beside the peers. See docs/speed.md and docs/gpu.md."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The peers import ONNX Runtime too.
