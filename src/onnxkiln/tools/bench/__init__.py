"""`onnxkiln bench`: races onnxkiln against its peers."""
