"""Refuse a model that could never run because of the size of what it computes."""

import math

import onnx_ir as ir

from onnxkiln.base.errors import ModelError
from onnxkiln.graph import dims, limits
from onnxkiln.graph.inference.fact import Fact
from onnxkiln.graph.inference.facts import Facts


def refuse_oversized(model: ir.Model, facts: Facts, limit: int = limits.LARGEST_TENSOR) -> None:
    """Raise ModelError if a result is over `limit` bytes even with every free size at 1.

    Subgraphs are left alone, since they may never run.
    """
    for node in model.graph:
        for value in node.outputs:
            shape = _with_ones(facts[value])
            dtype = facts[value].dtype
            bits = 8 if dtype in (None, ir.DataType.STRING) else dtype.bitwidth
            if math.prod(shape) * bits // 8 > limit or max(shape, default=0) >= 2**63:
                raise ModelError(
                    f'{node.op_type} node "{node.name}" makes a tensor of shape {shape}, which is '
                    f"too large for memory: the limit is {limit:,} bytes"
                )


def _with_ones(fact: Fact) -> tuple[int, ...]:
    shape = fact.shape or ()
    at_one = dims.substitution(dict.fromkeys(dims.symbols(*shape), 1))
    return tuple(max(dims.bounds(at_one(size))[0], 0) for size in shape)
