"""Timings beside the peers. See docs/speed.md and docs/gpu.md."""
