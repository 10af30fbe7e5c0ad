"""Small graphs with free sizes, compiled once and compared with ORT at several sizes."""

import re

import numpy as np
import onnx

from tests.support.models import build
from tests.support.native import agrees

# Longer than a vector with a tail, shorter than one, and 1, which broadcasts.
SIZES = ({"N": 3, "M": 37}, {"N": 18, "M": 2}, {"N": 1, "M": 1})
EMPTY = ({"N": 0, "M": 5}, {"N": 4, "M": 0})


def graph(inputs, body, constants=None, opset=18):
    """A model whose outputs are the values named y, y0, y1 and so on."""
    outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d*\b", body)))
    return build(f"({inputs}) => ({outputs}) {{ {body} }}", constants, opset=opset, ir_version=10)


def feed(model, sizes, **given):
    """Floats around 0, small integers, and both truth values, unless an input is given."""
    rng, inputs = np.random.default_rng(0), {}
    for value in model.graph.input:
        kind = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        if value.name in given:
            inputs[value.name] = np.asarray(given[value.name], dtype)
            continue
        drawn = 3 * rng.standard_normal(
            [sizes.get(d.dim_param, d.dim_value) for d in kind.shape.dim]
        )
        drawn = {"b": drawn > 0, "u": abs(drawn)}.get(dtype.kind, drawn)
        inputs[value.name] = np.asarray(drawn).astype(dtype)
    return inputs


def agrees_at(sizes, inputs, body, constants=None, opset=18, tolerance=1e-5):
    model = graph(inputs, body, constants, opset)
    return agrees(model, *(feed(model, each) for each in sizes), tolerance=tolerance)
