"""Random graphs, and the comparison of every target with ONNX Runtime on them."""
