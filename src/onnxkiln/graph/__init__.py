"""Reading, writing, shapes and rewrites of ONNX graphs."""
