"""Inference at full speed, and ONNX files. Everything here works on a copy of a model, from outside."""
