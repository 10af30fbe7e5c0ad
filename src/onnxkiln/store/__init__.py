"""The cache and `.kiln` files: keys, locks, atomic publishing, pruning. Knows nothing of ONNX."""
