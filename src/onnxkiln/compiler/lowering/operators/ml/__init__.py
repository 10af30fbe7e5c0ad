"""The operators of `ai.onnx.ml`. Where their text is silent, they do what ONNX Runtime does."""

from onnxkiln.compiler.lowering.operators.ml import (  # noqa: F401
    encoders,
    features,
    linear,
    trees,
)
