"""Small graphs that use ONNX Runtime's own operators, which they name as `ms.Operator`."""

import numpy as np
from onnx import helper

from tests.support.operators import graph


def ort_graph(inputs, body, constants=None, opset=18):
    model = graph(inputs, body.replace("ms.", "com.microsoft."), constants, opset)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def levels(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def rotary_tables(pairs, rows=256):
    angles = np.outer(np.arange(rows), 100.0 ** -np.linspace(0, 1, pairs)).astype(np.float32)
    return {"cos": np.cos(angles), "sin": np.sin(angles)}
