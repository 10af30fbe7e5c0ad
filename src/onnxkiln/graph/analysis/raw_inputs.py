"""The layers that read a model's inputs before any other layer has mixed them.

Real inputs may have one column that is thousands of times the rest, such as an income beside an
age. In integers neighbours share one scale, so that column would leave no levels for the others.
"""

import enum
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.graph.nodes import constant, operands, subgraphs
from onnxkiln.graph.operators import Kind, Role, operator

# Columns are evenly scaled if the largest is at most this many times the median.
_EVEN_SPREAD = 8


class _Origin(enum.IntEnum):
    """Where a value's numbers come from. Constants and sizes have no origin."""

    HIDDEN = 0  # A layer made them.
    MIXED = 1  # Raw numbers were added to a layer's, or put beside them.
    RAW = 2


def layer_weights(model: ir.Model) -> dict[str, Array]:
    """The float weights of each layer that mixes its input, by the name of its node."""
    found = {str(node.name): _weight_of(node) for node in model.graph.all_nodes()}
    return {name: weight for name, weight in found.items() if weight is not None}


def layers_unfit_for_int16(model: ir.Model, samples: Sequence[Mapping[str, Array]]) -> set[str]:
    """The layers that read raw inputs, if their weights suggest a column of a very different size.

    16 bits leave enough levels for an ordinary spread. With samples, the check measures the error.
    """
    layers = {} if samples else _Tracer(model).raw_layers
    return {str(node.name) for node, weight in layers.items() if _is_uneven(weight)}


def layers_unfit_for_int8(model: ir.Model, samples: Sequence[Mapping[str, Array]]) -> set[str]:
    """The names of the layers that read raw inputs, unless something shows that they need not."""
    tracer = _Tracer(model)
    if samples:
        names = samples[0].keys() & {value.name for value in tracer.sources}
        columns = ([sample[name] for sample in samples if name in sample] for name in names)
        if all(map(_has_even_columns, columns)):
            return set()
    elif len(tracer.raw_layers) == tracer.layer_count:
        # Keeping them all would ignore the request. Weights show an odd column by undoing it.
        return {str(node.name) for node, weight in tracer.raw_layers.items() if _is_uneven(weight)}
    return {str(node.name) for node in tracer.raw_layers}


class _Tracer:
    def __init__(self, model: ir.Model) -> None:
        self._origins = dict.fromkeys(model.graph.inputs, _Origin.RAW)
        self.sources = [value for value in model.graph.inputs if not _only_indexes(value)]
        self.raw_layers: dict[ir.Node, Array] = {}  # With their weights.
        self.layer_count = 0
        self._trace(model.graph)

    def _trace(self, graph: ir.Graph) -> None:
        for node in graph:
            read = [self._origins[x] for x in _numbers_of(node) if x in self._origins]
            for inner in subgraphs(node):
                if read:
                    self._origins |= dict.fromkeys(inner.inputs, max(read))
                self._trace(inner)
                read += [self._origins[x] for x in inner.outputs if x in self._origins]
            if operator(node).kind is Kind.MEASUREMENT:
                continue
            if read or any(value in self._origins for value in operands(node)):
                self._origins |= dict.fromkeys(node.outputs, self._origin(node, read))

    def _origin(self, node: ir.Node, read: list[_Origin]) -> _Origin:
        record, weight = operator(node), _weight_of(node)
        if weight is not None and read:
            self.layer_count += 1
            if max(read) > _Origin.HIDDEN:
                self.raw_layers[node] = weight
            return _Origin.HIDDEN
        if not read or max(read) is _Origin.HIDDEN or record.kind is Kind.COMPARISON:
            return _Origin.HIDDEN
        if min(read) is _Origin.RAW:
            return _Origin.RAW
        joins = record.kind is Kind.MOVEMENT or Role.OFFSET in record.role(0)
        keeps = record.elementwise and min(read) > _Origin.HIDDEN
        return _Origin.MIXED if joins or keeps or subgraphs(node) else _Origin.HIDDEN


def _numbers_of(node: ir.Node) -> list[ir.Value]:
    """The inputs whose magnitudes reach the result."""
    record = operator(node)
    if record.kind is Kind.MOVEMENT:
        return list(record.inputs_as(Role.DATA).values())
    ignored = record.inputs_as(Role.INDEX | Role.SIZE | Role.LENGTH | Role.PAST).values()
    return [value for value in operands(node) if value not in ignored]


def _weight_of(node: ir.Node) -> Array | None:
    """The matrix or the filters by which a layer mixes its input."""
    record = operator(node)
    if record.elementwise or record.kind in (Kind.MOVEMENT, Kind.NORMALIZATION):
        return None
    arrays = (constant(value) for value in node.inputs)
    return next((x for x in arrays if x is not None and x.ndim > 1 and x.dtype.kind == "f"), None)


def _only_indexes(value: ir.Value) -> bool:
    return all(value not in _numbers_of(use.node) for use in value.uses())


def _has_even_columns(arrays: list[Array]) -> bool:
    """Whether the peaks are alike along the last axis, and along the channels of an image."""
    for axis in (-1, 1):
        tensors = [x for x in arrays if x.dtype.kind in "fiu" and x.size and x.ndim > max(axis, 0)]
        if len({x.shape[axis] for x in tensors}) == 1:
            if _spread(np.max([_peaks(x, axis) for x in tensors], 0)) > _EVEN_SPREAD:
                return False
        elif any(_spread(_peaks(x, axis)) > _EVEN_SPREAD for x in tensors):
            return False
    return True


def _is_uneven(weight: Array) -> bool:
    """Whether some row or column of weights is far smaller or larger than most."""
    for axis in (0, 1) if weight.size else ():
        peaks = _peaks(weight, axis)
        # A row of zeros ignores its column, which may then be anything, such as an id.
        if not peaks.all() or max(_spread(peaks), _spread(1 / peaks)) > _EVEN_SPREAD:
            return True
    return False


def _peaks(x: Array, axis: int) -> Array:
    peaks: Array = np.abs(np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1).astype(float)).max(1)
    return peaks


def _spread(peaks: Array) -> float:
    present = np.sort(peaks[peaks > 0])
    return float(present[-1] / present[(present.size - 1) // 2]) if present.size else 1.0
