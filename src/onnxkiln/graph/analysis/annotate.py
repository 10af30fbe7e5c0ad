"""Bring the declared types and shapes of outputs into line with the facts."""

from __future__ import annotations

import onnx_ir as ir

from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.nodes import graphs
from onnxkiln.graph.signature import clean_shape
from onnxkiln.sizes.dims import Dim, symbols


def annotate_outputs(model: ir.Model, facts: Facts) -> None:
    """A declared axis stays unless the facts show it to be stale, or know its size."""
    names: dict[Dim, str | None] = {}
    for value in model.graph.inputs:
        sizes = facts[value].shape
        if value.shape is not None and sizes is not None:
            for size, axis in zip(sizes, clean_shape(value.shape), strict=True):
                if not isinstance(axis, int):
                    names[size] = axis
    free, taken = symbols(*names), set(names.values())

    def best(size: Dim, declared: int | str | None) -> int | str | None:
        if isinstance(size, int):
            return size
        if isinstance(declared, int):
            return names.get(size) if size.symbols <= free else declared
        return names.get(size, declared) if declared is None or declared in taken else declared

    for graph in graphs(model.graph):
        for value in graph.outputs:
            fact = facts[value]
            if value.is_graph_input() or fact.dtype is None:
                continue
            if value.type is None:
                value.type = ir.TensorType(fact.dtype)
            if fact.shape is not None:
                fits = value.shape is not None and len(value.shape) == fact.rank
                old = clean_shape(value.shape) if value.shape and fits else [None] * fact.rank
                value.shape = ir.Shape(list(map(best, fact.shape, old)))
