"""Refuse a model that could never run because of the size of what it computes."""

import functools
import math

import onnx_ir as ir

from onnxkiln.base.errors import ModelError
from onnxkiln.graph import limits
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.sizes import dims


def refuse_oversized(model: ir.Model, facts: Facts, limit: int = limits.LARGEST_TENSOR) -> None:
    """Raise ModelError if a result is over `limit` bytes even with every free size at 1.

    Subgraphs are left alone, since they may never run.
    """
    at_one = functools.cache(_at_one)
    for node in model.graph:
        for value in node.outputs:
            shape, dtype = tuple(map(at_one, facts[value].shape or ())), facts[value].dtype
            bits = 8 if dtype in (None, ir.DataType.STRING) else dtype.bitwidth
            if math.prod(shape) * bits // 8 > limit or max(shape, default=0) >= 2**63:
                raise ModelError(
                    f'{node.op_type} node "{node.name}" makes a tensor of shape {shape}, which is '
                    f"too large for memory: the limit is {limit:,} bytes"
                )


def _at_one(size: dims.Dim) -> int:
    ones = dict.fromkeys(dims.symbols(size), 1)
    return max(dims.bounds(dims.substitution(ones)(size))[0], 0)
