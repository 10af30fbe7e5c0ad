"""ONNX Runtime's operators on weights of 2, 4 or 8 bits that have a scale for each block."""

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.operators.indexing import gather
from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.select.blocks import BlockWeights, suits_blocks
from onnxkiln.compiler.select.embeddings import embedding
from onnxkiln.compiler.select.precision import multiply_packed
from onnxkiln.compiler.tensor.core import Operand, Tensor, constant
from onnxkiln.compiler.tensor.expr import INT64, UINT8
from onnxkiln.compiler.tensor.maths import cast, scalar, where
from onnxkiln.compiler.tensor.movement import (
    full,
    move_axis,
    remap,
    replaced,
    reshape,
    squeeze,
    take,
    unsqueeze,
    with_shape,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim


def check_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"weights of {bits} bits are not supported")
    if block_size < 1 or block_size * bits % 8:
        raise ModelError(f"a block of {block_size} weights does not fill whole bytes")


def unpacked(packed: Tensor, bits: int, count: Dim) -> Tensor:
    """The `count` numbers in each row of bytes, lowest bits first."""
    if packed.dtype != UINT8 or not packed.rank:
        raise ModelError("packed numbers must be rows of uint8")
    *rows, length = packed.shape
    guards().equal(length, dims.ceil_divide(count * bits, 8), "a row has {} bytes, not {}")
    if bits == 8:
        return take(packed, len(rows), 0, count)
    numbers = (unsqueeze(packed, -1) >> constant(range(0, 8, bits), UINT8)) & (2**bits - 1)
    return take(reshape(numbers, [*rows, length * (8 // bits)]), len(rows), 0, count)


@lowers("MatMulNBits", domain="com.microsoft")
def matmul_n_bits(
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    groups: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Tensor:
    """An `accuracy_level` of 4 allows 8-bit activations. Float32 meets any other."""
    check_format(bits, block_size)
    if weight_prepacked or min(K, N) < 1 or packed.size == 0:
        raise UnsupportedError("weights that are empty or packed for a GPU are not supported")
    blocks, dtype = dims.ceil_divide(K, block_size), of_kind(scales, "f").dtype
    width, result = blocks * block_size, None
    packed = reshape(packed, [N, blocks, block_size * bits // 8])
    levels = cast(unpacked(packed, bits, block_size), dtype)
    zeros, scales = block_parameters(zeros, scales, bits, N, blocks)

    if groups is not None:
        order = take(_long_enough(groups, K), 0, 0, K)
        zeros, scales = (gather(squeeze(part, 2), order, axis=1) for part in (zeros, scales))
        weights = (take(reshape(levels, [N, width]), 1, 0, K) - zeros) * scales
        result = matmul(x, move_axis(weights, 0, 1))
    elif suits_blocks(x, stored := BlockWeights(bits, packed, zeros, scales)):
        depth = guards().equal(x.shape[-1], K, "{} columns cannot be multiplied by {} rows")
        result = multiply_packed(take(x, x.rank - 1, 0, depth), stored, accuracy_level == 4)
    if result is None:
        weights = take(reshape((levels - zeros) * scales, [N, width]), 1, 0, K)
        result = matmul(x, move_axis(weights, 0, 1))
    return result if bias is None else result + reshape(bias, [N])


def block_parameters(
    zeros: Tensor | None, scales: Tensor, bits: int, rows: Dim, blocks: Dim
) -> list[Tensor]:
    """The zero points and the scales, as `[row, block, 1]` floats."""
    if zeros is None:
        zeros = full([rows, blocks], 2 ** (bits - 1), scales.dtype)
    elif zeros.dtype.kind != "f":
        zeros = unpacked(reshape(zeros, [rows, dims.ceil_divide(blocks * bits, 8)]), bits, blocks)
    return [reshape(cast(part, scales.dtype), [rows, blocks, 1]) for part in (zeros, scales)]


def _long_enough(groups: Tensor, count: int) -> Tensor:
    guards().ordered(count, groups.size, "there are {} rows of weights, but g_idx has {} entries")
    return reshape(groups, [groups.size])


@lowers("GatherBlockQuantized", domain="com.microsoft")
def gather_block_quantized(
    table: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Tensor:
    """The table stays small: only what is looked up becomes floats. A bad index gives zeros.

    A uint8 table is packed along its last axis. A table of 4-bit integers arrives as int8.
    """
    check_format(bits, block_size)
    if table.dtype.kind == "f":
        raise UnsupportedError("tables of 8- and 4-bit floats are not supported")
    axis, blocked = (normalize_axis(own, table.rank) for own in (gather_axis, quantize_axis))
    shape, packed = table.shape, of_kind(table, "iu").dtype == UINT8
    if packed:
        shape = replaced(shape, table.rank - 1, shape[-1] * (8 // bits))
        if bits < 8 and axis == table.rank - 1:
            raise ModelError("a table cannot be gathered along the axis that is packed")
    blocks = replaced(shape, blocked, dims.ceil_divide(shape[blocked], block_size))
    indices = cast(of_kind(indices, "iu"), INT64)
    valid = (indices >= scalar(-shape[axis])) & (indices < scalar(shape[axis]))
    indices = where(valid, indices, 0)

    def looked_up(parameter: Tensor, name: str) -> Tensor:
        parameter = with_shape(parameter, blocks, name)
        by_weight = remap(parameter, blocked, shape[blocked], lambda at: at // block_size)
        return cast(gather(by_weight, indices, axis=axis), scales.dtype)

    levels = gather(table, indices, axis=axis)
    zero: Operand = 0
    if packed:
        levels = levels if bits == 8 else unpacked(levels, bits, shape[-1])
        zero = 2 ** (bits - 1)
    if zeros is not None:
        zero = looked_up(unpacked(zeros, bits, blocks[-1]) if packed else zeros, "the zero points")
    result = (cast(levels, scales.dtype) - zero) * looked_up(of_kind(scales, "f"), "the scales")
    if packed and (table.rank, axis, blocked) == (2, 0, 1) and shape[1] % block_size == 0:
        by_block = reshape(table, [*blocks, block_size * bits // 8])
        parameters = block_parameters(zeros, scales, bits, *blocks)
        result = embedding(result, indices, [by_block, *parameters])
    return where(reshape(valid, [*valid.shape, *[1] * (table.rank - 1 - axis)]), result, 0)
