"""Matrix products, and the layers that are made of them."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxkiln.graph.fact import need, unknown_shape
from onnxkiln.graph.nodes import constant, made_by, operands
from onnxkiln.graph.operators.record import Kind, Operator, Role, SameShape, define, record
from onnxkiln.graph.operators.rows import Rows
from onnxkiln.graph.operators.shape_rules import broadcast_shapes
from onnxkiln.sizes.dims import Shape, product
from onnxkiln.sizes.guards import Guards


@record("MatMul")
class MatMul(Operator):
    right_input = 1

    def demanded_sizes(self, weight: Sequence[int]) -> Mapping[int, int]:
        return {-1: weight[-2]}

    def row_inputs(self) -> Sequence[ir.Value | None]:
        right = self.optional(1)
        is_matrix = len(self.inputs) == 2 and right is not None and right is not self.optional(0)
        return self.inputs[:1] if is_matrix and self._has_rank_two(right) else ()

    def source_axes(self, axis: int) -> dict[int, int]:
        if axis == -2 and len(self.inputs) == 2 and min(self.x.rank, self.fact(1).rank) >= 2:
            return {0: axis}
        return super().source_axes(axis)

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

    def rows(self, rows: Rows) -> int:
        a, b, *offsets = operands(self.node)
        need(all(value not in rows.axes and rows.is_uniform(value, -2) for value in offsets))
        need(not offsets or product(self.facts[offsets[0]].dims) == 1)
        if rows.rank(b) == 1:
            return rows.beside(self.node, [-1])
        need(rows.rank(a) > 1)
        for value, other, free in ((a, b, -2), (b, a, -1)):
            if rows.axes.get(value) == rows.rank(value) + free and other not in rows.axes:
                need(value is a or not offsets)
                return self.result.rank + free
        axis = rows.aligned([a, b], self.node.outputs[0])
        need(axis < self.result.rank - 2)
        return axis


define("MatMulInteger", MatMul, weight_levels=[(1, 3)])
define(
    "QLinearMatMul",
    MatMul,
    kind=Kind.QUANTIZATION,
    right_input=3,
    weight_levels=[(3, 5)],
    rows=Operator.rows,
)


@record("Gemm")
class Gemm(Operator):
    def demanded_sizes(self, weight: Sequence[int]) -> Mapping[int, int]:
        return {} if self.attribute("transA") else {-1: weight[self.attribute("transB", 0)]}

    def shape(self) -> Shape:
        a, b = self.x.dims, self.fact(1).shape or unknown_shape(2)
        *leading, _ = (*a[:-2], *a[-2:][::-1]) if self.attribute("transA") else a
        return (*leading, b[0 if self.attribute("transB") else 1])

    def rows(self, rows: Rows) -> int:
        a, b, *bias = operands(self.node)
        need(rows.rank(a) == 2 and b not in rows.axes)
        need(rows.axes.get(a) == int(bool(self.attribute("transA"))))
        if bias and bias[0] in rows.axes:
            need(rows.aligned(bias, self.node.outputs[0]) == 0)
        elif bias:
            need(rows.is_uniform(bias[0], -2))
        return 0


@record("Einsum")
class Einsum(Operator):
    def letters(self) -> tuple[list[str], str]:
        """Those of each input, and those of the result."""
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

    def rows(self, rows: Rows) -> int:
        terms, result = self.letters()
        pairs = list(zip(operands(self.node), terms, strict=True))
        (letter,) = {term[rows.axes[value]] for value, term in pairs if value in rows.axes}
        need(all(term.count(letter) == (value in rows.axes) for value, term in pairs))
        return result.index(letter)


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

    def rows(self, rows: Rows) -> int:
        for value in operands(self.node):
            mask = value is self.optional(3)
            if value in rows.axes or not mask:
                need(rows.axes.get(value) == 0 and (not mask or rows.rank(value) == 4))
            else:
                need(rows.is_uniform(value, -4))
        return 0


@record("GRU LSTM RNN", roles=[*[Role.OTHER] * 4, Role.LENGTH, Role.OTHER], sized_by_onnx=True)
class Recurrent(Operator):
    def rows(self, rows: Rows) -> list[int]:
        batch = 0 if self.attribute("layout") else 1
        wanted = {0: batch, 4: 0, 5: batch, 6: batch}  # The sequence, its lengths and the states.
        for index, value in enumerate(self.inputs):
            if value is not None and (value in rows.axes or index in (0, 4)):
                need(value in rows.axes and rows.axes[value] == wanted.get(index))
            elif value is not None and index in wanted:
                need(rows.is_uniform(value, batch - 3))
        return [2 * batch, batch, batch]


define("RotaryEmbedding", SameShape)
define("GeGLU GroupedMatMul LinearAttention SwiGLU")
