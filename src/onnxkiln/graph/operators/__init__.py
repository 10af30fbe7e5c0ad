"""One record for each ONNX operator, by family. `operator(node)` finds a node's record."""

from onnxkiln.graph.operators import (  # noqa: F401
    contrib,
    control,
    elementwise,
    generators,
    indexing,
    ml,
    movement,
    normalization,
    products,
    reductions,
    windows,
)
from onnxkiln.graph.operators.record import Float64, Kind, Operator, Role, is_random, operator

__all__ = ["Float64", "Kind", "Operator", "Role", "is_random", "operator"]
