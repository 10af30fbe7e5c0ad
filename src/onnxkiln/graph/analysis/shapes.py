"""The shape of each operator's results, from the facts about its inputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.graph.analysis.fact import Fact, Unknown, unknown_shape, unknown_size
from onnxkiln.graph.nodes import attribute, attributes
from onnxkiln.graph.operators.families import BROADCASTING, REDUCTIONS, SHAPE_KEEPING, UNARY
from onnxkiln.graph.operators.shape_rules import (
    broadcast_shapes,
    normalize_axes,
    normalize_axis,
    reshaped,
    sliced,
    windows,
)
from onnxkiln.sizes.dims import (
    Dim,
    Shape,
    at_most,
    bounds,
    ceil_divide,
    choose,
    is_equal,
    long_divide,
    maximum,
    product,
)
from onnxkiln.sizes.guards import Guards

# A rule takes the node and a Fact, or None, for each input. It gives the shape that all outputs
# have, or a list of the first outputs' shapes.
ShapeRule = Callable[..., "Shape | list[Shape]"]
SHAPE_RULES: dict[str, ShapeRule] = {}


def shapes(*op_types: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return register


def listed(node: ir.Node, name: str, given: Fact | None) -> list[int]:
    """A list that is an attribute in old opsets and an input in new ones."""
    return list(attribute(node, name, ())) if given is None else given.numbers


@shapes(*UNARY, *SHAPE_KEEPING)
def same(node: ir.Node, x: Fact, *rest: Fact | None) -> list[Shape]:
    return [x.dims] * (2 if node.op_type == "Dropout" else 1)


@shapes("DynamicQuantizeLinear")
def dynamic_quantize(node: ir.Node, x: Fact) -> list[Shape]:
    return [x.dims, (), ()]


@shapes(*BROADCASTING)
def broadcast(node: ir.Node, *inputs: Fact) -> Shape:
    return broadcast_shapes(Guards(), *(fact.dims for fact in inputs))


@shapes("Expand")
def expand(node: ir.Node, x: Fact, target: Fact) -> Shape:
    return broadcast_shapes(Guards(), x.dims, tuple(target.vector))


@shapes("ConstantOfShape")
def constant_of_shape(node: ir.Node, target: Fact) -> Shape:
    return tuple(target.vector)


@shapes("Shape")
def shape_of(node: ir.Node, x: Fact) -> Shape:
    if x.shape is None:
        return unknown_shape(1)
    return (len(x.shape[attribute(node, "start") : attribute(node, "end")]),)


@shapes("Size")
def size_of(node: ir.Node, x: Fact) -> Shape:
    return ()


@shapes("Range")
def count_range(node: ir.Node, start: Fact, limit: Fact, delta: Fact) -> Shape:
    stored = [fact.constant for fact in (start, limit, delta) if fact.constant is not None]
    if len(stored) == 3 and not start.is_followed:
        first, last, step = (float(tensor.numpy().item()) for tensor in stored)
        # Runtimes round this quotient differently, so only whole numbers are certain.
        if step and all(x.is_integer() and abs(x) < 2**23 for x in (first, last, step)):
            return (len(range(int(first), int(last), int(step))),)
    (stride,), span = delta.numbers, limit.vector[0] - start.vector[0]
    return (maximum(ceil_divide(span if stride > 0 else -span, abs(stride)), 0),)


@shapes("Reshape")
def reshape(node: ir.Node, x: Fact, target: Fact) -> Shape:
    sizes, literal = target.vector, attribute(node, "allowzero", 0)
    if x.shape is None:
        lowest = 0 if literal else 1
        return tuple(size if at_most(lowest, size) else unknown_size() for size in sizes)
    doubtful = [axis for axis, size in enumerate(sizes) if not at_most(1, size)]
    if len(doubtful) == 1:  # Whatever it says, it has to take what the others leave.
        (axis,) = doubtful
        left, rest = long_divide(product(x.shape), product(sizes[:axis] + sizes[axis + 1 :]))
        if rest == 0:
            return (*sizes[:axis], left, *sizes[axis + 1 :])
    if not literal:
        sizes[: x.rank] = map(_copy_zero, sizes, x.shape)
    if not all(size == -1 or at_most(0, size) for size in sizes):
        return tuple(size if at_most(0, size) else unknown_size() for size in sizes)
    return reshaped(Guards(), x.shape, sizes, allow_zero=True)


def _copy_zero(size: Dim, original: Dim) -> Dim:
    if size == 0:
        return original
    # Copying changes nothing if the original is 0 whenever the size is.
    if at_most(1, size) or size == -1 or long_divide(original, size)[1] == 0:
        return size
    multiple, rest = long_divide(size, original)
    if rest == 0 and isinstance(multiple, int):
        return size
    return (
        choose(size, size, original)
        if at_most(0, size)
        else choose(is_equal(size, 0), original, size)
    )


@shapes("Flatten")
def flatten(node: ir.Node, x: Fact) -> Shape:
    axis = attribute(node, "axis", 1)
    return product(x.dims[:axis]), product(x.dims[axis:])


@shapes("Squeeze")
def squeeze(node: ir.Node, x: Fact, axes: Fact | None = None) -> Shape:
    dropped = normalize_axes(listed(node, "axes", axes), x.rank)
    if dropped:
        return tuple(size for axis, size in enumerate(x.dims) if axis not in dropped)
    # Runtimes disagree about a list that is present but empty.
    if axes or node.attributes or any(is_equal(size, 1) not in (0, 1) for size in x.dims):
        raise Unknown
    return tuple(size for size in x.dims if size != 1)


@shapes("Unsqueeze")
def unsqueeze(node: ir.Node, x: Fact, axes: Fact | None = None) -> Shape:
    added, sizes = listed(node, "axes", axes), list(x.dims)
    for axis in sorted(normalize_axes(added, x.rank + len(added))):
        sizes.insert(axis, 1)
    return tuple(sizes)


@shapes("Transpose")
def transpose(node: ir.Node, x: Fact) -> Shape:
    order = attribute(node, "perm") or range(x.rank)[::-1]
    if sorted(order) != list(range(x.rank)):
        raise Unknown
    return tuple(x.dims[axis] for axis in order)


@shapes("Concat")
def concat(node: ir.Node, *parts: Fact) -> Shape:
    axis = normalize_axis(attribute(node, "axis"), parts[0].rank)
    # ONNX Runtime lets an empty part disagree on the other axes.
    full = [part.dims for part in parts if part.dims[axis] != 0] or [parts[0].dims]
    columns = list(zip(*full, strict=True))
    guards = Guards()
    result = [column[0] for column in columns]
    for index, column in enumerate(columns):
        for size in dict.fromkeys(column) if index != axis else ():
            result[index] = guards.equal(result[index], size)
    result[axis] = sum(columns[axis])
    return tuple(result)


@shapes("Split")
def split(node: ir.Node, x: Fact, given: Fact | None = None) -> list[Shape]:
    axis, count = normalize_axis(attribute(node, "axis", 0), x.rank), len(node.outputs)
    sizes: Sequence[Dim] = attribute(node, "split", ())
    if given is not None:
        sizes = given.constant.numpy().tolist() if given.constant else given.vector
    if not sizes:
        whole = x.dims[axis]
        each = ceil_divide(whole, count) if "num_outputs" in node.attributes else whole // count
        last = whole - each * (count - 1) if "num_outputs" in node.attributes else each
        sizes = [each] * (count - 1) + [last]
    return [(*x.dims[:axis], size, *x.dims[axis + 1 :]) for size in sizes]


def slice_bounds(
    node: ir.Node,
    x: Fact,
    starts: Fact | None = None,
    ends: Fact | None = None,
    axes: Fact | None = None,
    steps: Fact | None = None,
) -> dict[int, tuple[Dim, Dim, int]]:
    """For each axis that a Slice names: the first index, the number of indices and the step."""
    first = attribute(node, "starts") if starts is None else starts.vector
    last = attribute(node, "ends") if ends is None else ends.vector
    named = normalize_axes(listed(node, "axes", axes) or range(len(first)), x.rank)
    strides = steps.numbers if steps else [1] * len(first)
    taken = {}
    for axis, start, end, step in zip(named, first, last, strides, strict=True):
        # ONNX Runtime takes the largest integers for "to the end" even when walking backwards.
        if step < 0 and bounds(end)[1] >= 2**31 - 1 and not at_most(end, x.dims[axis]):
            raise Unknown
        taken[axis] = (*sliced(x.dims[axis], start, end, step), step)
    return taken


@shapes("Slice")
def slice_(node: ir.Node, x: Fact, *rest: Fact | None) -> Shape:
    taken = slice_bounds(node, x, *rest)
    return tuple(taken[axis][1] if axis in taken else size for axis, size in enumerate(x.dims))


@shapes("Gather")
def gather(node: ir.Node, x: Fact, indices: Fact) -> Shape:
    axis = normalize_axis(attribute(node, "axis", 0), x.rank)
    return (*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :])


@shapes("GatherElements")
def gather_elements(node: ir.Node, x: Fact, indices: Fact) -> Shape:
    return indices.dims


@shapes("GatherND")
def gather_nd(node: ir.Node, x: Fact, indices: Fact) -> Shape:
    depth = indices.dims[-1]
    if not isinstance(depth, int):
        raise Unknown
    return (*indices.dims[:-1], *x.dims[attribute(node, "batch_dims", 0) + depth :])


@shapes("NonZero")
def non_zero(node: ir.Node, x: Fact) -> Shape:
    return x.rank or unknown_size(), unknown_size()


@shapes("Tile")
def tile(node: ir.Node, x: Fact, repeats: Fact) -> Shape:
    return tuple(size * count for size, count in zip(x.dims, repeats.vector, strict=True))


@shapes("Pad")
def pad(
    node: ir.Node,
    x: Fact,
    pads: Fact | None = None,
    value: Fact | None = None,
    axes: Fact | None = None,
) -> Shape:
    amounts = attribute(node, "pads", ()) if pads is None else pads.vector
    named = normalize_axes(axes.numbers, x.rank) if axes else range(x.rank)
    sizes = list(x.dims)
    for axis, before, after in zip(
        named, amounts[: len(named)], amounts[len(named) :], strict=True
    ):
        sizes[axis] += before + after
    return tuple(sizes)


@shapes(*REDUCTIONS, "ArgMax", "ArgMin")
def reduce(node: ir.Node, x: Fact, axes: Fact | None = None) -> Shape:
    named = listed(node, "axes", axes)
    if node.op_type.startswith("Arg"):
        named = [attribute(node, "axis", 0)]
    if not named and attribute(node, "noop_with_empty_axes"):
        return x.dims
    reduced = normalize_axes(named or range(x.rank), x.rank)
    if attribute(node, "keepdims", 1):
        return tuple(1 if axis in reduced else size for axis, size in enumerate(x.dims))
    return tuple(size for axis, size in enumerate(x.dims) if axis not in reduced)


@shapes("MatMul", "MatMulInteger", "QLinearMatMul")
def matmul(node: ir.Node, a: Fact, *rest: Fact) -> Shape:
    b = rest[2 if node.op_type == "QLinearMatMul" else 0]
    batch = broadcast_shapes(Guards(), a.dims[:-2], b.dims[:-2])
    return (*batch, *a.dims[-2:-1], *(b.dims[-1:] if b.rank > 1 else ()))


@shapes("Gemm")
def gemm(node: ir.Node, a: Fact, b: Fact, c: Fact | None = None) -> Shape:
    *leading, _ = (*a.dims[:-2], *a.dims[-2:][::-1]) if attribute(node, "transA") else a.dims
    return (*leading, (b.shape or unknown_shape(2))[0 if attribute(node, "transB") else 1])


@shapes("Einsum")
def einsum(node: ir.Node, *inputs: Fact) -> Shape:
    terms, result = attribute(node, "equation").replace(" ", "").split("->")
    if "." in terms:
        raise Unknown
    sizes: dict[str, list[Shape]] = {letter: [] for letter in terms + result}
    for term, fact in zip(terms.split(","), inputs, strict=True):
        for letter, size in zip(term, fact.dims, strict=True):
            sizes[letter].append((size,))
    return tuple(broadcast_shapes(Guards(), *sizes[letter])[0] for letter in result)


def _window_counts(node: ir.Node, sizes: Shape, kernel: Sequence[Dim]) -> Shape:
    given = attributes(node)
    taps = [size for size in kernel if isinstance(size, int)]
    auto_pad = given.get("auto_pad") or "NOTSET"
    # Runtimes differ from the standard, and from each other, in these corners.
    if auto_pad != "NOTSET" and (given.get("ceil_mode") or max(given.get("dilations", [1])) > 1):
        return unknown_shape(len(sizes))
    found = windows(
        Guards(),
        sizes,
        taps,
        strides=given.get("strides"),
        dilations=given.get("dilations"),
        pads=given.get("pads"),
        auto_pad=auto_pad,
        ceil_mode=bool(given.get("ceil_mode")),
    )
    # A pool wider than its input yields 0 places or 1, by how the runtime rounds.
    pool = node.op_type.endswith("Pool")
    return tuple(
        unknown_size() if pool and w.stride > 1 and not at_most(1, w.count) else w.count
        for w in found
    )


@shapes("Conv", "ConvInteger", "QLinearConv")
def conv(node: ir.Node, x: Fact, *rest: Fact) -> Shape:
    weight = rest[2 if node.op_type == "QLinearConv" else 0]
    batch, _, *sizes = x.shape or unknown_shape(weight.rank)
    return (batch, weight.dims[0], *_window_counts(node, tuple(sizes), weight.dims[2:]))


@shapes("ConvTranspose")
def conv_transpose(node: ir.Node, x: Fact, weight: Fact, bias: Fact | None = None) -> Shape:
    batch, _, *sizes = x.shape or unknown_shape(weight.rank)
    given, rank = attributes(node), len(sizes)
    leading = (batch, weight.dims[1] * given.get("group", 1))
    if "output_shape" in given or given.get("auto_pad", "NOTSET") != "NOTSET":
        return (*leading, *unknown_shape(rank))
    strides, dilations = given.get("strides", [1] * rank), given.get("dilations", [1] * rank)
    pads, extra = given.get("pads", [0] * 2 * rank), given.get("output_padding", [0] * rank)
    return leading + tuple(
        strides[i] * (size - 1) + extra[i] + (weight.dims[2 + i] - 1) * dilations[i] + 1
        - (pads[i] + pads[rank + i])
        for i, size in enumerate(sizes)
    )  # fmt: skip


@shapes("AveragePool", "LpPool", "MaxPool")
def pool(node: ir.Node, x: Fact) -> Shape:
    return (*x.dims[:2], *_window_counts(node, x.dims[2:], attribute(node, "kernel_shape")))


@shapes("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(node: ir.Node, x: Fact) -> Shape:
    return (*x.dims[:2], *[1] * (x.rank - 2))


@shapes("Resize", "Upsample")
def resize(node: ir.Node, x: Fact, *rest: Fact | None) -> Shape:
    scales, sizes = (*rest, None)[:2] if len(rest) < 2 else (*rest, None)[1:3]
    named = normalize_axes(attribute(node, "axes") or range(x.rank), x.rank)
    result = list(x.dims)
    if sizes is not None and sizes.shape != (0,):
        if attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
            raise Unknown
        for axis, size in zip(named, sizes.vector, strict=True):
            result[axis] = size
        return tuple(result)
    cropping = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if scales is None or scales.constant is None or cropping:
        raise Unknown
    for axis, scale in zip(named, np.ravel(scales.constant.numpy()).tolist(), strict=True):
        # Any other product depends on the precision in which a runtime takes it.
        numerator, denominator = float(scale).as_integer_ratio()
        exact = max(numerator, denominator) <= 64
        result[axis] = result[axis] * numerator // denominator if exact else unknown_size()
    return tuple(result)
