"""Builds products with weights that stay quantized in blocks, and packs those weights."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
import xxhash

from onnxkiln.base.specs import Array, DType
from onnxkiln.compiler.llvm.microkernels.blocks import LONGEST_BLOCK
from onnxkiln.compiler.llvm.microkernels.tile import WORD
from onnxkiln.compiler.select.embeddings import tie
from onnxkiln.compiler.select.products import Geometry, panel_width, target_isa
from onnxkiln.compiler.tensor import expr, scope
from onnxkiln.compiler.tensor.core import Constant, Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, UINT8, UINT32, Expr, Op
from onnxkiln.compiler.tensor.movement import contiguous_along, locate, pad, static
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import BlockFormat, PackedProduct, QuantizedRows
from onnxkiln.sizes.dims import Dim

# The block in which float weights are quantized. One outlying activation spoils no more than this.
_BLOCK = 32
# Weights are packed this many bytes at a time, which keeps the temporary arrays in the cache.
_PIECE_BYTES = 1 << 20
_INT8 = BlockFormat(8, _BLOCK, FLOAT16, None)


class BlockWeights(NamedTuple):
    """Fixed weights that are `(level - zero) * scale`."""

    bits: int
    levels: Tensor  # [column, block, byte], lowest bits first
    zeros: Tensor  # [column, block, 1], as floats
    scales: Tensor


class _SameMemory:
    """Compares arrays by where they lie. It holds its array, so that no other can lie there."""

    def __init__(self, array: Array) -> None:
        self._array, self._place = array, (array.ctypes.data, array.shape, array.strides)

    def __hash__(self) -> int:
        return hash(self._place)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameMemory) and self._place == other._place


def _identity(array: Array) -> Hashable:
    """An array in the model's file is known by its place. A computed one may be computed again."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if owner is None:
        return xxhash.xxh3_128_digest(np.ascontiguousarray(array).data)
    return _SameMemory(array)


@functools.cache
def hadamard(size: int) -> Array:
    """The matrix of ones and minus ones by which `kernels.quantize.rotate` multiplies."""
    return functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], FLOAT32)] * int(math.log2(size)))


def block_weights(levels: Array, zeros: Array, scales: Array) -> BlockWeights:
    """From `[column, block, depth]` uint8 levels, which are packed in 4 bits if they fit."""
    lowest = min(levels.min(), zeros.min())
    bits = 4 if max(levels.max(), zeros.max()) - lowest < 16 else 8
    if bits == 4:
        levels, zeros = (
            levels[..., ::2] - lowest | (levels[..., 1::2] - lowest) << 4,
            zeros - lowest,
        )
    return BlockWeights(bits, constant(levels), *(constant(x, FLOAT32) for x in (zeros, scales)))


def suits_blocks(left: Tensor, weights: BlockWeights) -> bool:
    if not (left.rank and left.dtype == weights.scales.dtype == FLOAT32):
        return False
    if not all(part.fixed for part in weights[1:]):
        return False
    block = static(weights.levels.shape)[-1] * 8 // weights.bits
    return block.bit_count() == 1 and 16 <= block <= LONGEST_BLOCK


def block_product(
    left: Tensor, weights: BlockWeights, geometry: Geometry, in_integers: bool
) -> Tensor:
    """Rows of float32 times the weights. `in_integers` allows 8-bit rows and 16-bit scales.

    If the geometry has choices, the weights hold the columns of one matrix after another.
    """
    matrices = geometry.choices.matrices if geometry.choices else 1
    all_columns, blocks, length = static(weights.levels.shape)
    columns = all_columns // matrices
    zeros, scales = value(weights.zeros), value(weights.scales)
    short_scales = in_integers or np.array_equal(np.multiply(*_halved(scales)), scales)
    form = BlockFormat(
        weights.bits,
        length * 8 // weights.bits,
        FLOAT16 if short_scales else FLOAT32,
        _zero_type(zeros, weights.bits),
    )

    def parts() -> tuple[Array, ...]:
        return tuple(map(value, weights[1:]))

    def identify() -> Hashable:
        levels, zeros, scales = parts()
        return tuple(map(_identity, [levels, scales, *([] if form.zeros is None else [zeros])]))

    packed = _packed(form, (matrices, columns, blocks), in_integers, parts, identify)
    if matrices == 1:
        tie(weights[1:], functools.partial(_weight, form, packed))
    rows = _quantized_rows(left, form.bits, form.block, False) if in_integers else _float_rows(left)
    return _product(rows, form, packed, columns, geometry)


def int8_block_product(left: Tensor, right: Tensor, geometry: Geometry) -> Tensor:
    """`products.product` in 8-bit blocks, for fixed floats: one matrix, or those to choose from.

    The blocks of both are rotated first. That leaves the product as it is and evens out outliers.
    """
    packed, rotation = _int8_panels(right), constant(hadamard(_BLOCK))

    def weight(column: Dim, depth: Dim) -> Expr:
        other = expr.loop(_BLOCK)
        rotated = _weight(_INT8, packed, column, depth - depth % _BLOCK + other.dim)
        sign = rotation.at((other.dim, depth % _BLOCK))
        return expr.Fold(Op.ADD, other, expr.apply(Op.MUL, rotated, sign))

    if right.rank == 2:
        tie((right,), weight, transposed=True)
    return _product(
        _quantized_rows(left, 8, _BLOCK, True), _INT8, packed, right.shape[-1], geometry
    )


@scope.cached
def _int8_panels(right: Tensor) -> Tensor:
    *stack, depth, columns = static(right.shape)
    blocks = math.ceil(depth / _BLOCK)

    def quantize() -> tuple[Array, ...]:
        weights = value(right).reshape(-1, depth, columns)
        weights = np.pad(weights, [(0, 0), (0, -depth % _BLOCK), (0, 0)]).swapaxes(1, 2)
        weights = (weights.reshape(-1, _BLOCK) @ (hadamard(_BLOCK) / _BLOCK)).reshape(
            -1, blocks, _BLOCK
        )
        scales = np.multiply(*_halved(np.abs(weights).max(-1, keepdims=True) / 127))
        with np.errstate(all="ignore"):
            weights /= np.where(scales == 0, 1, scales)
            levels = (np.rint(weights, out=weights).clip(-128, 127, out=weights) + 128).astype(
                UINT8
            )
        return levels, np.empty(0), scales

    return _packed(_INT8, (math.prod(stack), columns, blocks), True, quantize)


def _product(
    rows: Tensor, form: BlockFormat, packed: Tensor, columns: Dim, geometry: Geometry
) -> Tensor:
    in_integers = isinstance(rows, QuantizedRows)
    base, within = locate(rows, [0] * rows.rank)[0], [0, 0] if in_integers else [0]
    product = PackedProduct(
        Operands.F32,
        FLOAT32,
        batch=geometry.batch,
        rows=geometry.rows,
        columns=columns,
        taps=(),
        depth=rows.shape[-len(within)],
        width=static(packed.shape)[1],
        left=lambda *at: (locate(rows, (*geometry.place(*at), *within))[1], 1),
        right=lambda _: 0,
        sources=(base, packed, base),
        order=geometry.order,
    )
    product.form = form
    return product.choosing(geometry.choices)


@scope.cached
def _float_rows(x: Tensor) -> Tensor:
    return contiguous_along(x, -1)


@scope.cached
def _quantized_rows(x: Tensor, bits: int, block: int, rotated: bool) -> Tensor:
    widths = [*[(0, 0)] * (x.rank - 1), (0, -x.shape[-1] % block)]
    levels = target_isa().block_microkernel(bits).activations
    return QuantizedRows(pad(x, widths), BlockFormat(bits, block, FLOAT32, None), levels, rotated)


def _zero_type(zeros: Array, bits: int) -> DType | None:
    zeros = zeros[tuple(slice(None if step else 1) for step in zeros.strides)]  # No repeats.
    if zeros.min() == zeros.max() == 2 ** (bits - 1):
        return None
    return UINT8 if (zeros == np.rint(zeros).clip(0, 255)).all() else FLOAT32


def _halved(scales: Array) -> tuple[Array, Array]:
    """Split scales into a power of two for each column, and the rest, which fits in float16."""
    exponents = np.frexp(np.abs(scales).max(1, keepdims=True))[1]
    factors = np.ldexp(np.float32(1), np.maximum(exponents - 8, -126))
    with np.errstate(over="ignore"):
        return factors, (scales / factors).astype(FLOAT16)


def _packed(
    form: BlockFormat,
    shape: tuple[int, int, int],
    in_integers: bool,
    parts: Callable[[], tuple[Array, ...]],
    identify: Callable[[], Hashable] | None = None,
) -> Tensor:
    """Words as `BlockFormat` lays them out. Their shape is `[panel, width, bytes a column / 4]`.

    `shape` counts the matrices, the columns of each, and the blocks of a column.
    """
    (matrices, columns, blocks), isa = shape, target_isa()
    width = panel_width(columns, isa.microkernel(Operands.F32))
    if in_integers:
        width = isa.block_microkernel(form.bits).vectors * isa.lanes
    panels, length = math.ceil(columns / width), math.ceil(form.column_bytes(blocks) / WORD)

    def load() -> Array:
        whole = np.zeros((matrices, panels, width * length * WORD), UINT8)
        fields, step = parts(), max(_PIECE_BYTES // whole.shape[-1], 1)
        for matrix, first in itertools.product(range(matrices), range(0, panels, step)):
            start = matrix * columns + first * width
            own = slice(start, min(start + step * width, (matrix + 1) * columns))
            _fill_panels(
                whole[matrix, first : first + step], form, width, *(x[own] for x in fields)
            )
        return whole.view(UINT32).reshape(-1, width, length)

    key = identify and (lambda: (form, shape, width, identify()))
    return Constant(UINT32, (matrices * panels, width, length), load, key)


def _fill_panels(
    panels: Array, form: BlockFormat, width: int, levels: Array, zeros: Array, scales: Array
) -> None:
    """Write `[column, block, element]` arrays into the bytes of their panels."""
    columns, blocks, _ = levels.shape

    def write(target: Array, field: Array) -> None:
        """`target` holds the bytes of `[panel, block, element, column of the panel]`."""
        if columns % width:
            field = np.pad(field, [(0, -columns % width), (0, 0), (0, 0)])
        by_panel = np.moveaxis(field.reshape(-1, width, *field.shape[1:]), 1, -1)
        target.view(field.dtype).reshape(by_panel.shape)[...] = by_panel

    factors = np.ones((columns, 1, 1), FLOAT32)
    if form.scales == FLOAT16:
        factors, scales = _halved(scales)
    write(panels[:, : WORD * width], factors)
    body = panels[:, WORD * width : form.column_bytes(blocks) * width]
    body = body.reshape(len(panels), blocks, form.block_bytes * width)
    write(body[..., : form.scales_at * width], np.ascontiguousarray(levels).view(UINT32))
    write(body[..., form.scales_at * width : form.zeros_at * width], scales)
    if form.zeros is not None:
        write(body[..., form.zeros_at * width :], zeros.astype(form.zeros))


def _weight(form: BlockFormat, packed: Tensor, column: Dim, depth: Dim) -> Expr:
    """One weight, as a float."""
    _, width, length = static(packed.shape)

    def field(start: Dim, dtype: DType, shift: Dim = 0, bits: int = 0) -> Expr:
        """This column's element of the row that is `start * width` bytes into its panel."""
        per_word = WORD // dtype.itemsize
        at = start * (width // WORD) + column % width // per_word
        word = packed.at((column // width, at // length, at % length))
        shift = shift + column % per_word * (8 * dtype.itemsize)
        word = expr.apply(Op.SHR, word, expr.apply(Op.CAST, expr.size(shift), dtype=UINT32))
        if bits:
            word = expr.apply(Op.AND, word, expr.constant(2**bits - 1, UINT32))
        word = expr.apply(Op.CAST, word, dtype=np.dtype(f"u{dtype.itemsize}"))
        return expr.apply(Op.CAST, expr.apply(Op.BITCAST, word, dtype=dtype), dtype=FLOAT32)

    block = WORD + depth // form.block * form.block_bytes
    word, place = depth % form.block // form.per_word, depth % form.per_word
    level = field(block + word * WORD, UINT32, place * form.bits, form.bits)
    zero = expr.constant(form.middle, FLOAT32)
    if form.zeros is not None:
        zero = field(block + form.zeros_at, form.zeros)
    scale = expr.apply(Op.MUL, field(block + form.scales_at, form.scales), field(0, FLOAT32))
    return expr.apply(Op.MUL, expr.apply(Op.SUB, level, zero), scale)
