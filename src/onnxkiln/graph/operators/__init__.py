"""What is known about each ONNX operator."""
