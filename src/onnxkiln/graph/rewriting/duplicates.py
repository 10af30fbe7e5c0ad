"""Recognise, within one graph, what has been computed or stored before."""

import functools
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir
import xxhash

from onnxkiln.base.specs import Array
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.operators import is_random, operator
from onnxkiln.graph.operators.schemas import schema

_PLAIN = frozenset(
    ir.AttributeType[name] for name in ("INT", "INTS", "FLOAT", "FLOATS", "STRING", "STRINGS")
)
_FIRST_ELEMENTS = 1024


class Duplicates:
    """`digests` outlives one walk over the graph, so that no weight is read twice."""

    def __init__(self, facts: Facts, digests: dict[ir.Value, Hashable]) -> None:
        self._facts, self._digests = facts, digests
        self._constants: dict[Hashable, ir.Value] = {}
        self._nodes: dict[Hashable, ir.Node] = {}

    def earlier_constant(self, value: ir.Value) -> ir.Value | None:
        if value not in self._digests:
            assert value.const_value is not None
            self._digests[value] = _digest(value.const_value)
        earlier = self._constants.get(self._digests[value])
        if earlier is not None and earlier is not value and earlier.is_initializer():
            return earlier
        self._constants[self._digests[value]] = value
        return None

    def earlier_results(self, node: ir.Node) -> Sequence[ir.Value] | None:
        key = self._key(node)
        if key is None:
            return None
        earlier = self._nodes.get(key)
        if earlier is not None and earlier.graph is not None:
            return earlier.outputs
        self._nodes[key] = node
        return None

    def _key(self, node: ir.Node) -> Hashable | None:
        # Nothing says that an operator outside the standard gives the same answer twice.
        if node.domain or schema(node.op_type, self._facts.opset) is None or is_random(node):
            return None
        fact = self._facts[node.outputs[0]]
        if fact.elements is not None and len(node.outputs) == 1:
            return fact.dtype, fact.shape, tuple(fact.elements.flat)
        settings: list[Hashable] = []
        for name, entry in sorted(node.attributes.items()):
            if entry.type == ir.AttributeType.TENSOR:
                settings.append((name, _digest(entry.value)))
            elif entry.type in _PLAIN:
                settings.append((name, repr(entry.value)))  # Unlike ==, this tells 0.0 from -0.0.
            else:
                return None
        inputs = tuple(node.inputs)
        unordered = operator(node).commutative and self._facts.opset >= 7
        wanted = tuple(bool(value.name) for value in node.outputs)
        return node.op_type, frozenset(inputs) if unordered else inputs, tuple(settings), wanted


def _digest(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING:
        return object()
    return tensor.dtype, tensor.shape.numpy(), _Content(tensor)


class _Content:
    """A tensor's bytes as a key. A large weight is read whole only if another starts as it does."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self._tensor = tensor
        self._start = xxhash.xxh3_64_intdigest(self._bytes(tensor.numpy().flat[:_FIRST_ELEMENTS]))

    @staticmethod
    def _bytes(array: Array) -> memoryview:
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data

    @functools.cached_property
    def _whole(self) -> bytes:
        return xxhash.xxh3_128_digest(self._bytes(self._tensor.numpy()))

    def __hash__(self) -> int:
        return self._start

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Content) and self._whole == other._whole
