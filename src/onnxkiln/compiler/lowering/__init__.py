"""ONNX operators in terms of tensors, one file a family."""
