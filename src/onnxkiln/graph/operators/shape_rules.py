"""The size arithmetic that ONNX operators share. Each rule records what it takes for granted."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxkiln.sizes.dims import (
    Derived,
    Dim,
    Shape,
    SizeOp,
    as_atom,
    at_most,
    ceil_divide,
    choose,
    clamp,
    floor_divide,
    is_equal,
    is_less,
    long_divide,
    maximum,
    product,
    stretched,
)
from onnxkiln.sizes.guards import Guards, ShapeError

# Slice bounds this far out stand for "the end": no tensor that fits in memory reaches them.
_SENTINEL = 2**60


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} does not exist in a tensor of rank {rank}")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normal)) < len(normal):
        raise ShapeError(f"axes {list(axes)} name one axis twice")
    return normal


def broadcast_shapes(guards: Guards, *shapes: Shape) -> Shape:
    result: list[Dim] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis in range(-len(shape), 0):
            result[axis] = _broadcast(guards, result[axis], shape[axis])
    return tuple(result)


def _broadcast(guards: Guards, a: Dim, b: Dim) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    a, b = guards.simplest(a), guards.simplest(b)
    message = "sizes {} and {} cannot be broadcast together"
    if _one_together(a, b) or _one_together(b, a) or is_equal(a, 1) == is_equal(b, 1):
        return guards.equal(a, b, message)
    guards.require(is_equal(a, b) + is_equal(a, 1) + is_equal(b, 1), message, a, b)
    return stretched(a, b)


def _one_together(a: Dim, b: Dim) -> bool:
    """Whether `a` is `min(b, n)` with `n > 1`, as a table sliced to a length is."""
    atom = as_atom(a)
    if not (isinstance(atom, Derived) and atom.operation is SizeOp.MIN and b in atom.operands):
        return False
    return all(operand == b or at_most(2, operand) for operand in atom.operands)


def reshaped(guards: Guards, shape: Shape, sizes: Sequence[Dim]) -> Shape:
    """The result of a Reshape in which -1 takes what is left, and 0 is itself."""
    for size in sizes:
        guards.ordered(-1, size, "a target size of {1} is not valid")
    free = [is_less(size, 0) for size in sizes]
    guards.ordered(sum(free), 1, "only one target size may be -1")
    total = product(shape)
    known = product(choose(flag, 1, size) for flag, size in zip(free, sizes, strict=True))
    left = floor_divide(total, known)
    result = tuple(
        maximum(choose(flag, left, size), 0) for flag, size in zip(free, sizes, strict=True)
    )
    guards.equal(total, product(result), "{} elements cannot fill a shape of {} elements")
    return result


def copy_zero(size: Dim, original: Dim) -> Dim:
    """A target size of Reshape, in which 0 stands for the size that the axis had."""
    if size == 0:
        return original
    # Copying changes nothing if the original is 0 whenever the size is.
    if at_most(1, size) or at_most(size, -1) or long_divide(original, size)[1] == 0:
        return size
    multiple, rest = long_divide(size, original) if original != 0 else (0, 0)
    if rest == 0 and isinstance(multiple, int):
        return size
    if at_most(0, size):
        return choose(size, size, original)
    return choose(is_equal(size, 0), original, size)


def sliced(size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first index and the number of indices that Slice takes from one axis."""

    def position(bound: Dim, low: Dim, high: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= _SENTINEL:
            return high if bound > 0 else low
        return clamp(bound + choose(-bound, size, 0), low, high)

    def forward() -> tuple[Dim, Dim]:
        first = position(start, 0, size)
        return first, ceil_divide(maximum(position(end, 0, size) - first, 0), maximum(step, 1))

    def backward() -> tuple[Dim, Dim]:
        first = position(start, 0, size - 1)
        span = choose(size, maximum(first - position(end, -1, size - 1), 0), 0)
        return first, ceil_divide(span, maximum(-step, 1))

    if step == 0:
        raise ShapeError("a slice step cannot be 0")
    if isinstance(step, int):
        return forward() if step > 0 else backward()
    first, count = (choose(step, a, b) for a, b in zip(forward(), backward(), strict=True))
    return first, count


@dataclass(frozen=True)
class Window:
    """A window that slides along one axis: its size, its padding, and how many places it takes."""

    size: int  # 0 if it is free.
    stride: int
    dilation: int
    before: Dim
    after: Dim
    count: Dim

    def position(self, place: Dim, tap: Dim) -> Dim:
        """Where a tap of the window at `place` lies in the input. Padding lies outside it."""
        return place * self.stride + tap * self.dilation - self.before


def windows(
    guards: Guards,
    sizes: Shape,
    kernel_shape: Sequence[Dim],
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: bool = False,
) -> tuple[Window, ...]:
    """The windows of a convolution or a pool over the spatial axes `sizes`."""
    rank = len(sizes)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    if {len(kernel_shape), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(f"the window's attributes do not fit {rank} spatial axes")
    fixed = [size for size in kernel_shape if isinstance(size, int)]
    if min((*fixed, *strides, *dilations), default=1) < 1 or min(pads, default=0) < 0:
        raise ShapeError("window sizes, strides and dilations must be positive, and pads not less")
    if auto_pad not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ShapeError(f"auto_pad {auto_pad!r} is not valid")

    def window(axis: int) -> Window:
        size, stride, taps = sizes[axis], strides[axis], kernel_shape[axis]
        reach = (taps - 1) * dilations[axis] + 1
        before: Dim = pads[axis]
        after: Dim = pads[rank + axis]
        if auto_pad.startswith("SAME"):
            count = ceil_divide(size, stride)
            padding = maximum((count - 1) * stride + reach - size, 0)
            before = (padding + int(auto_pad == "SAME_LOWER")) // 2
            after = padding - before
        else:
            slack = size + before + after - reach
            count = (ceil_divide(slack, stride) if ceil_mode else slack // stride) + 1
            if ceil_mode:  # The last window may not start in the padding.
                count = count - is_less(size + before - 1, (count - 1) * stride)
            guards.require(count + 1, "an axis of size {} is too short for {} taps", size, reach)
        guards.ordered(1, taps, "a window cannot have {1} taps")
        fixed_taps = taps if isinstance(taps, int) else 0
        return Window(fixed_taps, stride, dilations[axis], before, after, maximum(count, 0))

    return tuple(window(axis) for axis in range(rank))
