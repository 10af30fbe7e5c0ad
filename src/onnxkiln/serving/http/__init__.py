"""`onnxkiln serve`: the Open Inference Protocol over Batchers."""
