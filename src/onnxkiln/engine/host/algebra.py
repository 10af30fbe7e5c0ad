"""Linear algebra that no kernel does."""

import numpy as np

from onnxkiln.base.specs import Array


def determinant(x: Array) -> Array:
    return np.asarray(np.linalg.det(x))
