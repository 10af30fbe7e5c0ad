"""Stands in for ONNX Runtime in programs that were written for it."""
