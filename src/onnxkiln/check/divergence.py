"""Finds the first tensor on which two models, or two engines, differ."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.check.compare import Difference, difference, is_float
from onnxkiln.graph.nodes import values_read


@dataclass(frozen=True)
class Divergence:
    """A tensor of the first model, the node that makes it, and how the second model's differs."""

    tensor: str
    node: str
    op_type: str
    error: float
    reason: str | None = None


def shared_ancestors(first: ir.Model, second: ir.Model, outputs: Iterable[str]) -> list[str]:
    """The tensors that these outputs depend on and that both models name, in graph order."""
    in_second = {value.name for node in second.graph for value in node.outputs}
    needed: set[str | None] = set(outputs)
    names = []
    for node in reversed(first.graph):
        made = [str(value.name) for value in node.outputs if value.name and value.name in needed]
        if made:
            needed.update(value.name for value in values_read(node))
            names += [name for name in reversed(made) if name in in_second]
    return names[::-1]


def first_divergence(
    model: ir.Model,
    names: Iterable[str],
    actual: Mapping[str, Array],
    expected: Mapping[str, Array],
    tolerance: float,
) -> Divergence | None:
    outputs = {value.name for value in model.graph.outputs}
    for name in names:
        if name not in actual or name not in expected:
            continue
        got, want = actual[name], expected[name]
        are_tensors = isinstance(got, np.ndarray) and isinstance(want, np.ndarray)
        if name not in outputs and are_tensors and is_float(got) == is_float(want):
            got = got.astype(want.dtype)  # A rewrite may narrow the type of an inner tensor.
        found = difference(got, want)
        if not found.error <= tolerance:
            return divergence_at(model, name, found)
    return None


def divergence_at(model: ir.Model, name: str, found: Difference) -> Divergence:
    node = next(node for node in model.graph if name in (value.name for value in node.outputs))
    return Divergence(name, str(node.name), node.op_type, found.error, found.reason)
