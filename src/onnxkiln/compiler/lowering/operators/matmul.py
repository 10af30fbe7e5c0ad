"""Matrix products."""

from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.select.attention import fused_attention
from onnxkiln.compiler.select.precision import has_kernel, multiply
from onnxkiln.compiler.select.products import Geometry, product
from onnxkiln.compiler.select.signed_selection import signed_selection
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import ProductOf, Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT64, INT64, Op
from onnxkiln.compiler.tensor.layout import typical
from onnxkiln.compiler.tensor.maths import cast, reduce
from onnxkiln.compiler.tensor.movement import (
    expand,
    move_axis,
    reshape,
    squeeze,
    take,
    unsqueeze,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import broadcast_shapes
from onnxkiln.sizes.dims import Shape
from onnxkiln.sizes.guards import ShapeError


@lowers("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if not (a.rank and b.rank):
        raise ShapeError("a matrix product needs operands of rank 1 or more")
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    if a.rank == 1:
        return squeeze(matmul(unsqueeze(a, 0), b), -2)
    depth = guards().equal(a.shape[-1], b.shape[-2], "{} columns cannot be multiplied by {} rows")
    batch = broadcast_shapes(guards(), a.shape[:-2], b.shape[:-2])
    if a.dtype == b.dtype == FLOAT64 and min(map(typical, (a.shape[-2], b.shape[-1]))) > 2:
        return _multiply(take(a, a.rank - 1, 0, depth), take(b, b.rank - 2, 0, depth), batch)
    if not (has_kernel(a) and has_kernel(b)):
        return squeeze(reduce(Op.ADD, unsqueeze(a, -1) * unsqueeze(b, -3), [len(batch) + 1]), -2)
    if (fused := fused_attention(a, b, batch)) is not None:
        return fused
    a, b = take(a, a.rank - 1, 0, depth), take(b, b.rank - 2, 0, depth)
    if (picked := signed_selection(a, b)) is not None:
        return picked
    if a.fixed and not b.fixed:  # Weights go on the right, where they are packed ahead.
        return move_axis(_multiply(move_axis(b, -1, -2), move_axis(a, -1, -2), batch), -1, -2)
    result = _multiply(a, b, batch)
    if not b.fixed:
        result.known_as = ProductOf(*(expand(x, (*batch, *x.shape[-2:])) for x in (a, b)))
    return result


def _multiply(a: Tensor, b: Tensor, batch: Shape) -> Tensor:
    a = expand(a, (*batch, *a.shape[-2:]))
    times = product if a.dtype == FLOAT64 else multiply  # float64 has no lower precision.
    if all(size == 1 for size in b.shape[:-2]):  # Then the whole batch is rows of one product.
        return times(a, reshape(b, b.shape[-2:]), Geometry.of_rows(a.shape[:-1]))
    return times(a, b, Geometry(batch, a.shape[-2:-1], lambda at, row, _: (*at, *row)))


@lowers("Gemm", since=7)
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    opset: int = 13,
) -> Tensor:
    if b.rank != 2 or (a.rank != 2 and opset < 29):
        raise ShapeError("both operands must be matrices")
    a = move_axis(a, -1, -2) if transA and a.rank > 1 else a
    b = move_axis(b, 0, 1) if transB else b
    result = matmul(a, b)
    if a.dtype.kind != "f" and not (_is_whole(alpha) and (c is None or _is_whole(beta))):
        c = expand(constant(0, a.dtype) if c is None else c, result.shape)
        return host("integers.gemm", [a, b, c], [(a.dtype, c.shape)], alpha=alpha, beta=beta)[0]
    result = _scaled(result, alpha)
    if c is not None and beta != 0:
        result = result + expand(_scaled(c, beta), result.shape)
    return result


def _is_whole(factor: float) -> bool:
    return factor % 1 == 0 and abs(factor) < 2**63


def _scaled(x: Tensor, factor: float) -> Tensor:
    if factor == 1:
        return x
    return x * (factor if x.dtype.kind == "f" else cast(constant(factor, INT64), x.dtype))
