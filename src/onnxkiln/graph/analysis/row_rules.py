"""Where each operator puts the axis that holds the rows of a batch. See `rows`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxkiln.graph.analysis.fact import Unknown
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.analysis.shapes import slice_bounds
from onnxkiln.graph.nodes import attribute, constant, integers, made_by, operand, operands, optional
from onnxkiln.graph.operators.families import BROADCASTING, REDUCTIONS, RESHAPING, UNARY
from onnxkiln.graph.operators.shape_rules import normalize_axes, normalize_axis
from onnxkiln.sizes.dims import Dim, long_divide, product, symbols


@dataclass
class Rows:
    """A value that is in neither `axes` nor `counters` is the same for every batch."""

    facts: Facts
    count: Dim
    axes: dict[ir.Value, int]
    counters: set[ir.Value] = field(default_factory=set)  # Shapes that hold the number of rows.

    def counts(self, *dims: Dim) -> bool:
        return not symbols(*dims).isdisjoint(symbols(self.count))

    def rank(self, value: ir.Value) -> int:
        return self.facts[value].rank

    def only_in_first(self, node: ir.Node) -> int:
        """The rows' axis in the first input, given that no other input has rows."""
        x, *rest = node.inputs
        _need(x in self.axes and self.axes.keys().isdisjoint(rest))
        return self.axes[operand(node, 0)]

    def is_uniform(self, value: ir.Value, axis: int) -> bool:
        """Whether a value without rows is the same all along an axis, counted from the end."""
        if self.rank(value) < -axis or self.facts[value].dims[axis] == 1:
            return True
        if spread := made_by(value, "Expand"):
            return self.is_uniform(operand(spread, 0), axis)
        if (array := constant(value)) is not None:
            return bool((array == array.take([0], axis)).all())
        return made_by(value, "ConstantOfShape") is not None

    def aligned(self, values: Sequence[ir.Value], result: ir.Value) -> int:
        """The rows' axis, counted from the end, of values that are broadcast together."""
        (axis,) = {self.axes[value] - self.rank(value) for value in values if value in self.axes}
        for value in values:
            if value in self.axes:
                _need(self.facts[value].dims[axis] == self.facts[result].dims[axis])
            else:
                _need(self.is_uniform(value, axis))
        return axis


# A rule gives the rows' axis in all outputs, or in each. It raises Unknown if rows may mix.
RowRule = Callable[[ir.Node, Rows], int | list[int]]
ROW_RULES: dict[str, tuple[RowRule, int | None]] = {}


def follows(*op_types: str, shape_input: int | None = None) -> Callable[[RowRule], RowRule]:
    """Only the `shape_input` may hold the number of rows."""

    def register(rule: RowRule) -> RowRule:
        ROW_RULES.update(dict.fromkeys(op_types, (rule, shape_input)))
        return rule

    return register


def _need(condition: object) -> None:
    if not condition:
        raise Unknown


def _listed(node: ir.Node, name: str, index: int) -> list[int]:
    numbers = integers(node, name, index)
    if numbers is None:
        raise Unknown
    return numbers


def _beside(node: ir.Node, rows: Rows, worked: Iterable[int]) -> int:
    axis = rows.only_in_first(node)
    _need(axis not in normalize_axes(list(worked), rows.rank(operand(node, 0))))
    return axis


def _counts_only_at(node: ir.Node, rows: Rows, index: int, axis: int) -> None:
    if (target := optional(node, index)) in rows.counters:
        assert target is not None
        sizes = rows.facts[target].vector
        del sizes[axis - rows.rank(node.outputs[0])]
        _need(not rows.counts(*sizes))


@follows(*UNARY, "Dropout")
def unary(node: ir.Node, rows: Rows) -> int:
    return rows.only_in_first(node)


@follows(*BROADCASTING)
def broadcast(node: ir.Node, rows: Rows) -> int:
    return rows.rank(node.outputs[0]) + rows.aligned(operands(node), node.outputs[0])


@follows("DequantizeLinear", "QuantizeLinear")
def quantize(node: ir.Node, rows: Rows) -> int:
    scale = rows.facts[operand(node, 1)].dims
    _need(len(scale) < 2)
    return _beside(node, rows, [] if product(scale) == 1 else [attribute(node, "axis", 1)])


@follows(
    *("Conv", "ConvInteger", "ConvTranspose", "QLinearConv", "DepthToSpace", "SpaceToDepth"),
    *("AveragePool", "LpPool", "MaxPool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"),
    *("BatchNormalization", "GroupNormalization", "InstanceNormalization", "LRN"),
)
def images(node: ir.Node, rows: Rows) -> int:
    # The indices of MaxPool count through the whole batch.
    _need(rows.only_in_first(node) == 0 and len(node.outputs) == 1)
    _need(not attribute(node, "training_mode"))
    return 0


@follows("GridSample", "Attention")
def paired_batches(node: ir.Node, rows: Rows) -> int:
    for value in operands(node):
        mask = node.op_type == "Attention" and value is optional(node, 3)
        if value in rows.axes or not mask:
            _need(rows.axes.get(value) == 0 and (not mask or rows.rank(value) == 4))
        else:
            _need(rows.is_uniform(value, -4))
    return 0


@follows("Resize", "Upsample", shape_input=3)
def resize(node: ir.Node, rows: Rows) -> int:
    axis, x = rows.only_in_first(node), rows.facts[operand(node, 0)]
    mode = attribute(node, "coordinate_transformation_mode", "")
    _need(rows.facts[node.outputs[0]].dims[axis] == x.dims[axis] and not mode.startswith("tf_"))
    _need("axes" not in node.attributes or optional(node, 3) not in rows.counters)
    _counts_only_at(node, rows, 3, axis)
    return axis


@follows("Hardmax", "LogSoftmax", "Softmax", "LayerNormalization", "RMSNormalization")
def normalize(node: ir.Node, rows: Rows) -> int:
    soft, old = not node.op_type.endswith("Normalization"), rows.facts.opset < 13
    rank = rows.rank(operand(node, 0))
    first = normalize_axis(attribute(node, "axis", 1 if soft and old else -1), rank)
    axis = _beside(node, rows, [first] if soft and not old else range(first, rank))
    _need(all(rows.is_uniform(value, axis - rank) for value in operands(node)[1:]))
    return axis


@follows("LpNormalization", "Split", "TopK")
def along_axis(node: ir.Node, rows: Rows) -> int:
    return _beside(node, rows, [attribute(node, "axis", 0 if node.op_type == "Split" else -1)])


@follows("CumSum")
def cumulate(node: ir.Node, rows: Rows) -> int:
    return _beside(node, rows, _listed(node, "axis", 1))


@follows("Trilu")
def triangle(node: ir.Node, rows: Rows) -> int:
    return _beside(node, rows, [-2, -1])


@follows(*REDUCTIONS, "ArgMax", "ArgMin")
def reduce(node: ir.Node, rows: Rows) -> int:
    arg = node.op_type.startswith("Arg")
    named = [attribute(node, "axis", 0)] if arg else _listed(node, "axes", 1)
    _need(named or attribute(node, "noop_with_empty_axes"))
    axis, reduced = _beside(node, rows, named), normalize_axes(named, rows.rank(operand(node, 0)))
    return axis if attribute(node, "keepdims", 1) else axis - sum(a < axis for a in reduced)


@follows("Slice", shape_input=2)
def slice_(node: ir.Node, rows: Rows) -> int:
    axis, x = rows.only_in_first(node), rows.facts[operand(node, 0)]
    taken = slice_bounds(node, x, *rows.facts.of_inputs(node)[1:])
    _need(taken.get(axis) in (None, (0, x.dims[axis], 1)))
    _need(not any(rows.counts(count) for at, (_, count, _) in taken.items() if at != axis))
    return axis


@follows("Pad")
def pad(node: ir.Node, rows: Rows) -> int:
    pads = _listed(node, "pads", 1)
    named = _listed(node, "axes", 3) or range(len(pads) // 2)
    return _beside(node, rows, [a for i, a in enumerate(named) if pads[i] or pads[len(named) + i]])


@follows("Tile")
def tile(node: ir.Node, rows: Rows) -> int:
    return _beside(node, rows, [a for a, n in enumerate(_listed(node, "repeats", 1)) if n != 1])


@follows("Transpose")
def transpose(node: ir.Node, rows: Rows) -> int:
    order = attribute(node, "perm") or range(rows.rank(operand(node, 0)))[::-1]
    return list(order).index(rows.only_in_first(node))


@follows(*RESHAPING, shape_input=1)
def reshape(node: ir.Node, rows: Rows) -> int:
    before = product(rows.facts[operand(node, 0)].dims[: rows.only_in_first(node)])
    shape = rows.facts[node.outputs[0]].dims
    for axis, size in enumerate(shape):
        if product(shape[:axis]) == before and long_divide(size, rows.count)[1] == 0:
            _need(node.op_type == "Reshape" or optional(node, 1) not in rows.counters)
            _counts_only_at(node, rows, 1, axis)
            return axis
    raise Unknown


@follows("Expand", shape_input=1)
def expand(node: ir.Node, rows: Rows) -> int:
    x, result = operand(node, 0), node.outputs[0]
    _need(node.inputs[1] not in rows.axes)
    if x in rows.axes:
        axis = rows.rank(result) + rows.aligned([x], result)
    else:
        axis = _counting_axis(result, rows)
        _need(rows.is_uniform(x, axis - rows.rank(result)))
    return axis


@follows("ConstantOfShape", shape_input=0)
def fill(node: ir.Node, rows: Rows) -> int:
    _need(node.inputs[0] not in rows.axes)
    return _counting_axis(node.outputs[0], rows)


def _counting_axis(value: ir.Value, rows: Rows) -> int:
    (axis,) = [axis for axis, size in enumerate(rows.facts[value].dims) if rows.counts(size)]
    return axis


@follows("Concat")
def concat(node: ir.Node, rows: Rows) -> int:
    axis = rows.rank(node.outputs[0]) + rows.aligned(operands(node), node.outputs[0])
    _need(axis != normalize_axis(attribute(node, "axis"), rows.rank(node.outputs[0])))
    return axis


@follows("Gather")
def gather(node: ir.Node, rows: Rows) -> int:
    table, indices = operands(node)
    along = normalize_axis(attribute(node, "axis", 0), rows.rank(table))
    if table not in rows.axes:
        return along + rows.axes[indices]
    axis = _beside(node, rows, [along])
    return axis if axis < along else axis + rows.rank(indices) - 1


@follows("GatherElements", "GatherND", "ScatterElements")
def index_within_rows(node: ir.Node, rows: Rows) -> int:
    x = rows.facts[operand(node, 0)]
    for value in operands(node):
        _need(rows.axes.get(value) == 0 and rows.facts[value].dims[0] == x.dims[0])
    _need(attribute(node, "batch_dims") or normalize_axis(attribute(node, "axis", 0), x.rank))
    return 0


@follows("OneHot")
def one_hot(node: ir.Node, rows: Rows) -> int:
    axis = rows.only_in_first(node)
    return axis + (normalize_axis(attribute(node, "axis", -1), rows.rank(node.outputs[0])) <= axis)


@follows("MatMul", "MatMulInteger")
def matmul(node: ir.Node, rows: Rows) -> int:
    (a, b, *offsets), result = operands(node), node.outputs[0]
    _need(all(v not in rows.axes and rows.is_uniform(v, -2) for v in offsets))
    _need(not offsets or product(rows.facts[offsets[0]].dims) == 1)
    if rows.rank(b) == 1:
        return _beside(node, rows, [-1])
    _need(rows.rank(a) > 1)
    for value, other, free in ((a, b, -2), (b, a, -1)):
        if rows.axes.get(value) == rows.rank(value) + free and other not in rows.axes:
            _need(value is a or not offsets)
            return rows.rank(result) + free
    axis = rows.aligned([a, b], result)
    _need(axis < -2)
    return rows.rank(result) + axis


@follows("Gemm")
def gemm(node: ir.Node, rows: Rows) -> int:
    a, b, *bias = operands(node)
    _need(rows.rank(a) == 2)
    _need(rows.axes.get(a) == int(bool(attribute(node, "transA"))) and b not in rows.axes)
    for value in bias:
        _need(
            rows.aligned(bias, node.outputs[0]) == -2
            if value in rows.axes
            else rows.is_uniform(value, -2)
        )
    return 0


@follows("Einsum")
def einsum(node: ir.Node, rows: Rows) -> int:
    terms, result = attribute(node, "equation").replace(" ", "").split("->")
    pairs = list(zip(operands(node), terms.split(","), strict=True))
    (letter,) = {term[rows.axes[value]] for value, term in pairs if value in rows.axes}
    _need("." not in terms and all(term.count(letter) == (v in rows.axes) for v, term in pairs))
    return int(result.index(letter))


@follows("GRU", "LSTM", "RNN")
def recurrent(node: ir.Node, rows: Rows) -> list[int]:
    batch = 0 if attribute(node, "layout") else 1
    wanted = {0: batch, 4: 0, 5: batch, 6: batch}  # The sequence, its lengths and the states.
    for index, value in enumerate(node.inputs):
        if value is not None and (value in rows.axes or index in (0, 4)):
            _need(value in rows.axes and rows.axes[value] == wanted.get(index))
        elif value is not None and index in wanted:
            _need(rows.is_uniform(value, batch - 3))
    return [2 * batch, batch, batch]
