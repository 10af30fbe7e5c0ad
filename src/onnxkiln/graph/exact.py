"""NumPy formulas for the operators that ONNX Runtime computes less exactly than their type allows.

It takes integer powers and reductions through float64, computes `exp(x) - 1` as it is written, lets
ArgMax pass over a NaN, and takes only spaces for whitespace.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.specs import Array, DType
from onnxkiln.graph.nodes import attribute

_Formula = Callable[..., Any]  # Takes the node, and then its inputs.


def has_formula(node: ir.Node, dtype: ir.DataType | None) -> bool:
    """`dtype` is that of the node's first input."""
    return dtype is not None and _formula(node, dtype) is not None


def exact_results(node: ir.Node, inputs: Sequence[Array]) -> list[Array] | None:
    """None if there is no formula for these inputs, or if the true result does not fit its type."""
    x, *others = inputs
    formula = _formula(node, ir.DataType.from_numpy(x.dtype))
    if formula is _split_at_whitespace:
        return list(formula(node, x))
    if formula is None or not x.size:
        return None
    wide = x.astype(np.float64 if x.dtype.kind == "f" else object)
    try:
        with np.errstate(all="ignore"):
            result = formula(node, wide, *others)
            if formula in (_arg_max, _arg_min):
                return [np.asarray(result, np.int64)]
            result = np.asarray(result, wide.dtype)
            return [result.astype(x.dtype)] if _fits(result, x.dtype) else None
    except (OverflowError, TypeError, ValueError):
        return None


def _fits(result: Array, dtype: DType) -> bool:
    if dtype.kind == "f":
        return True
    return all(
        np.iinfo(dtype).min <= n <= np.iinfo(dtype).max for n in (result.min(), result.max())
    )


def _formula(node: ir.Node, dtype: ir.DataType) -> _Formula | None:
    if node.op_identifier()[:2] == ("", "StringSplit"):
        return None if attribute(node, "delimiter") else _split_at_whitespace
    kind = "" if node.domain or dtype.numpy().isbuiltin != 1 else dtype.numpy().kind
    return {"f": _OF_FLOATS, "i": _OF_INTEGERS, "u": _OF_INTEGERS}.get(kind, {}).get(node.op_type)


def _split_at_whitespace(node: ir.Node, x: Array) -> list[Array]:
    texts = [each.decode() if isinstance(each, bytes) else each for each in x.flat]
    rows = [text.strip().split(None, attribute(node, "maxsplit", -1)) for text in texts]
    parts = np.full((len(rows), max(map(len, rows), default=0)), "", object)
    for padded, row in zip(parts, rows, strict=True):
        padded[: len(row)] = row
    counts = np.array([len(row) for row in rows], np.int64)
    return [parts.reshape(*x.shape, parts.shape[1]), counts.reshape(x.shape)]


def _elu(node: ir.Node, x: Array) -> Array:
    return np.where(x < 0, attribute(node, "alpha", 1.0) * np.expm1(x), x)


def _selu(node: ir.Node, x: Array) -> Any:
    below = attribute(node, "alpha", 1.67326319217681) * np.expm1(x)
    return attribute(node, "gamma", 1.05070102214813) * np.where(x < 0, below, x)


def _celu(node: ir.Node, x: Array) -> Array:
    alpha = attribute(node, "alpha", 1.0)
    return np.where(x < 0, alpha * np.expm1(x / alpha), x)


def _arg_max(node: ir.Node, x: Array) -> Any:
    axis, keep = attribute(node, "axis", 0), bool(attribute(node, "keepdims", 1))
    if attribute(node, "select_last_index", 0):
        return -1 - np.flip(x, axis).argmax(axis, keepdims=keep) + x.shape[axis]
    return x.argmax(axis, keepdims=keep)


def _arg_min(node: ir.Node, x: Array) -> Any:
    return _arg_max(node, -x)


def _power(_: ir.Node, x: Array, exponent: Array) -> Any:
    if ((exponent < 0) | (exponent > 64) | (exponent % 1 != 0)).any():
        raise ValueError("the power may be a fraction, or too long to compute")
    return x ** exponent.astype(np.int64).astype(object)


def _reduction(combine: Callable[[list[int]], int]) -> _Formula:
    def formula(node: ir.Node, x: Array, given: Array | None = None) -> Array:
        axes = list(attribute(node, "axes", ()) if given is None else given.flat)
        if not axes and not attribute(node, "noop_with_empty_axes", 0):
            axes = list(range(x.ndim))
        kept = x.ndim - len(axes)
        moved = np.moveaxis(x, axes, range(kept, x.ndim))
        rows = moved.reshape(math.prod(moved.shape[:kept]), -1).tolist()
        result = np.array([combine(row) for row in rows], object).reshape(moved.shape[:kept])
        return np.expand_dims(result, axes) if attribute(node, "keepdims", 1) else result

    return formula


def _mean(row: list[int]) -> int:
    """Rounded towards zero."""
    total = sum(row)
    return total // len(row) if total >= 0 else -(-total // len(row))


def _product(row: list[int]) -> int:
    if all(row) and sum(abs(number) > 1 for number in row) > 64:
        raise OverflowError
    return math.prod(row) if all(row) else 0


def _squares(row: list[int]) -> int:
    return sum(number * number for number in row)


_OF_FLOATS: dict[str, _Formula] = {
    "ArgMax": _arg_max,
    "ArgMin": _arg_min,
    "Celu": _celu,
    "Elu": _elu,
    "Selu": _selu,
}
_OF_INTEGERS: dict[str, _Formula] = {
    "Pow": _power,
    "ReduceL1": _reduction(lambda row: sum(map(abs, row))),
    "ReduceL2": _reduction(lambda row: math.isqrt(_squares(row))),
    "ReduceMean": _reduction(_mean),
    "ReduceProd": _reduction(_product),
    "ReduceSum": _reduction(sum),
    "ReduceSumSquare": _reduction(_squares),
}
