"""Sizes as exact integer formulas, and the guards that they rest on. Knows nothing of ONNX."""
