"""Reading, validating and writing ONNX files."""
