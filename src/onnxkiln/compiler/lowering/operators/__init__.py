"""ONNX operators, one file a family. Importing a family registers its operators."""

from onnxkiln.compiler.lowering.operators import (  # noqa: F401
    activations,
    control_flow,
    convolution,
    dropout,
    elementwise,
    generators,
    indexing,
    matmul,
    normalization,
    reductions,
    scatters,
    selection,
    shapes,
)
