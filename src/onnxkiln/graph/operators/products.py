"""Matrix products, and the layers that are made of them."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxkiln.graph.fact import need, unknown_shape
from onnxkiln.graph.intervals import Interval, around_zero
from onnxkiln.graph.nodes import constant, made_by, operands
from onnxkiln.graph.operators.record import (
    AxisMap,
    Float64,
    Kind,
    Operator,
    Role,
    SameShape,
    define,
    record,
)
from onnxkiln.graph.operators.shape_rules import broadcast_shapes
from onnxkiln.sizes.dims import Shape, product
from onnxkiln.sizes.guards import Guards


@record("MatMul", float64=Float64.RUNTIME)
class MatMul(Operator):
    right_input = 1

    def demanded_sizes(self, weight: Sequence[int]) -> Mapping[int, int]:
        return {-1: weight[-2]}

    @staticmethod
    def _has_rank_two(weight: ir.Value | None) -> bool:
        while node := made_by(weight, "Transpose", "Cast", "DequantizeLinear"):
            weight = node.inputs[0]
        stored = None if weight is None else weight.const_value
        return stored is not None and len(stored.shape) == 2

    def columns(self) -> int | None:
        weight = constant(self.optional(self.right_input))
        return None if weight is None or weight.ndim < 2 else int(weight.shape[-1])

    def shape(self) -> Shape:
        a, b = self.x.dims, self.fact(self.right_input).dims
        batch = broadcast_shapes(Guards(), a[:-2], b[:-2])
        return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        if axis < -1 and self._has_rank_two(self.optional(1)):  # This needs no inferred shapes.
            return AxisMap({0: axis})
        if self.fact(1).rank == 1:
            return AxisMap({0: axis - 1})
        need(self.x.rank > 1)
        return AxisMap({-1: {1: -1}, -2: {0: -2}}.get(axis, {0: axis, 1: axis}))


@record("MatMulInteger", weight_levels=[(1, 3)])
class MatMulInteger(MatMul):
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        """Zero points may differ between the columns, but not along the mapped axis."""
        need(not self.optional(2) or product(self.fact(2).dims) == 1)
        need(not self.optional(3) or (axis < -1 and product(self.fact(3).dims[:-1]) == 1))
        return super().axis_map(result, axis)


define(
    "QLinearMatMul",
    MatMul,
    kind=Kind.QUANTIZATION,
    right_input=3,
    makes_levels=True,
    weight_levels=[(3, 5)],
    axis_map=Operator.axis_map,
)


@record("Gemm", float64=Float64.RUNTIME)
class Gemm(Operator):
    def demanded_sizes(self, weight: Sequence[int]) -> Mapping[int, int]:
        return {} if self.attribute("transA") else {-1: weight[self.attribute("transB", 0)]}

    def shape(self) -> Shape:
        a, b = self.x.dims, self.fact(1).shape or unknown_shape(2)
        *leading, _ = (*a[:-2], *a[-2:][::-1]) if self.attribute("transA") else a
        return (*leading, b[0 if self.attribute("transB") else 1])

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(axis == -2 and self.x.rank == 2)
        left = {0: -1 if self.attribute("transA") else -2}
        return AxisMap(left | {2: -2} if self.optional(2) else left)

    def float_interval(self, *inputs: Interval) -> Interval:
        a, b, *bias = inputs
        depth = self.x.longest([-2 if self.attribute("transA") else -1])
        factor = depth * abs(self.attribute("alpha", 1))
        offset = sum(each.magnitude for each in bias) * abs(self.attribute("beta", 1))
        return around_zero((a * b).magnitude * factor + offset)


@record("Einsum", float64=Float64.RUNTIME)
class Einsum(Operator):
    def letters(self) -> tuple[list[str], str]:
        """The subscripts of each input, and those of the result."""
        terms, result = self.attribute("equation").replace(" ", "").split("->")
        need("." not in terms)
        return terms.split(","), result

    def shape(self) -> Shape:
        terms, result = self.letters()
        sizes: dict[str, list[Shape]] = {letter: [] for letter in "".join([*terms, result])}
        for term, value in zip(terms, operands(self.node), strict=True):
            for letter, size in zip(term, self.facts[value].dims, strict=True):
                sizes[letter].append((size,))
        return tuple(broadcast_shapes(Guards(), *sizes[letter])[0] for letter in result)

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        terms, letters = self.letters()
        letter = letters[axis]
        need(all(term.count(letter) <= 1 for term in terms))
        return AxisMap({at: t.index(letter) - len(t) for at, t in enumerate(terms) if letter in t})

    def float_interval(self, *inputs: Interval) -> Interval:
        terms, kept = self.letters()
        sizes = {
            letter: self.facts[value].longest([axis])
            for term, value in zip(terms, operands(self.node), strict=True)
            for axis, letter in enumerate(term)
            if letter not in kept and self.facts[value].dims[axis] != 1
        }
        return math.prod(inputs[1:], start=inputs[0]) * Interval(0, math.prod(sizes.values()))


define("Det", sized_by_onnx=True)


def keys_and_values(past: int) -> dict[int, tuple[int, int]]:
    """The caches of an operator that takes its past keys here, and its past values next."""
    return {1: (past, 2), 2: (past + 1, 2)}


@record(
    "Attention", roles=[Role.OTHER, Role.OTHER, Role.OTHER, Role.PAST], caches=keys_and_values(4)
)
class Attention(Operator):
    def head_size(self, output: int) -> int | None:
        width, is_split = self.input_width(output), len(self.fact(output).shape or ()) == 4
        return (
            width if is_split or not width else width // max(self.attribute("kv_num_heads", 1), 1)
        )

    def shape(self) -> list[Shape]:
        width = self.fact(2).dims[-1]
        if self.x.rank == 3:  # The heads lie side by side.
            width = width // self.attribute("kv_num_heads") * self.attribute("q_num_heads")
        return [(*self.x.dims[:-1], width)]

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        batch = self.map_batch(result, axis, (0, 1, 2, 4, 5, 6)).inputs
        return AxisMap({**batch, 3: -4} if self.optional(3) else batch)  # The mask is broadcast.


@record("GRU LSTM RNN", roles=[*[Role.OTHER] * 4, Role.LENGTH, Role.OTHER], sized_by_onnx=True)
class Recurrent(Operator):
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        batch = -3 if self.attribute("layout") else -2
        need(axis == (-4 if batch == -3 and result.index() == 0 else batch))
        inputs = {0: batch, 4: -1, 5: batch, 6: batch}  # The sequence, its lengths and the states.
        return AxisMap({at: source for at, source in inputs.items() if self.optional(at)})


define("RotaryEmbedding", SameShape)
define("GeGLU GroupedMatMul LinearAttention SwiGLU")
