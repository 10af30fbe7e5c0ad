"""Operators that move elements between channels and pixels, and LRN."""

from collections.abc import Sequence

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Tensor, View
from onnxkiln.compiler.tensor.expr import Expr, Op
from onnxkiln.compiler.tensor.maths import Reduction, exp, log
from onnxkiln.compiler.tensor.movement import full, inside, pad, replaced, reshape
from onnxkiln.compiler.tensor.operations import Assembly, Piece
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import lengths
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError


def _block_order(x: Tensor, blocksize: int, mode: str) -> layout.AxisOrder:
    """How `[channel, row in block, column in block]` lie among the channels of the deep tensor."""
    if x.rank != 4 or blocksize < 1:
        raise ShapeError("the input must have rank 4, and blocksize must be positive")
    if mode not in ("DCR", "CRD"):
        raise ModelError(f"mode {mode!r} is not valid")
    return (1, 2, 0) if mode == "DCR" else (0, 1, 2)


def _divided(size: Dim, divisor: Dim) -> Dim:
    whole = dims.is_equal(size % divisor, 0)
    guards().require(whole, "an axis of size {} cannot be divided by {}", size, divisor)
    return size // divisor


@lowers("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    order = _block_order(x, blocksize, mode)
    batch, depth, height, width = x.shape
    channels = _divided(depth, blocksize**2)

    def place(index: Shape) -> Shape:
        n, channel, row, column = index
        within = (channel, row % blocksize, column % blocksize)
        deep = layout.flatten(within, (channels, blocksize, blocksize), order)
        return n, deep, row // blocksize, column // blocksize

    shape = (batch, channels, height * blocksize, width * blocksize)
    return View(x, shape, place, x.order, whole=True)


@lowers("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    order = _block_order(x, blocksize, mode)
    batch, channels, height, width = x.shape
    block = (channels, blocksize, blocksize)

    def place(index: Shape) -> Shape:
        n, deep, row, column = index
        digits = layout.unflatten(deep, tuple(block[axis] for axis in order))
        channel, down, across = (digits[order.index(axis)] for axis in range(3))
        return n, channel, row * blocksize + down, column * blocksize + across

    shape = (batch, dims.product(block), _divided(height, blocksize), _divided(width, blocksize))
    return View(x, shape, place, x.order, whole=True)


@lowers("Col2Im", since=18)
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """Each tap of the blocks is added to the padded image in turn, a line at a time."""
    image, block = lengths(image_shape), lengths(block_shape)
    rank = len(image)
    strides, dilations, pads = (
        strides or [1] * rank,
        dilations or [1] * rank,
        pads or [0] * 2 * rank,
    )
    if x.rank != 3 or {len(block), len(strides), len(dilations), len(pads) / 2} != {rank}:
        raise ShapeError(f"the input or the attributes do not fit {rank} spatial axes")
    if min((*strides, *dilations), default=0) < 1 or min(pads) < 0:
        raise ShapeError("strides and dilations must be positive, and pads not less")

    def blocks_along(axis: int) -> Dim:
        guards().require(block[axis], "a block cannot be empty")
        slack = image[axis] + sum(pads[axis::rank]) - (block[axis] - 1) * dilations[axis] - 1
        return dims.maximum(slack // strides[axis] + 1, 0)

    counts = tuple(map(blocks_along, range(rank)))
    guards().equal(x.shape[2], dims.product(counts), "there are {} blocks, but the image has {}")
    channels = _divided(x.shape[1], dims.product(block))

    def place(index: Shape) -> Shape:
        taps, which = index[2 : 2 + rank], index[2 + rank :]
        return *index[:2], *(which[n] * strides[n] + taps[n] * dilations[n] for n in range(rank))

    shape = (x.shape[0], channels, *(image[n] + sum(pads[n::rank]) for n in range(rank)))
    blocks = Piece(reshape(x, [x.shape[0], channels, *block, *counts]), place, Op.ADD)
    padded = Assembly(x.dtype, shape, [Piece(full(shape, 0, x.dtype), lambda at: at), blocks], None)
    return pad(padded, [(0, 0), (0, 0), *((-pads[n], -pads[rank + n]) for n in range(rank))])


@lowers("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    if x.rank < 2 or size < 1:
        raise ShapeError("the input must have channels, and size must be positive")

    def square(index: Shape, tap: Shape) -> Expr:
        channel = index[1] + tap[0] - (size - 1) // 2
        element = x.at(replaced(index, 1, channel))
        squared = expr.apply(Op.MUL, element, element)
        return expr.guarded(inside(channel, x.shape[1]), squared, expr.constant(0, x.dtype))

    energy = Reduction(Op.ADD, x.dtype, x.shape, (size,), square, [x], x.order)
    return x * exp(-beta * log(bias + energy * (alpha / size)))
