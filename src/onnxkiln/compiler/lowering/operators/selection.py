"""Operators that sort, scan or pick by value. They run on the host, between kernels."""

import functools

from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import INT64
from onnxkiln.compiler.tensor.movement import replaced, reshape
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import lengths
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes.dims import Dim


def _accumulate(
    op: str, x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0
) -> list[Tensor]:
    inputs = [of_kind(x, "iuf"), reshape(of_kind(axis, "i"), ())]
    results = [(x.dtype, x.shape)]
    return host(
        "selection.accumulate", inputs, results, op=op, exclusive=exclusive, reverse=reverse
    )


lowers("CumSum")(functools.partial(_accumulate, "add"))
lowers("CumProd")(functools.partial(_accumulate, "multiply"))


@lowers("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> list[Tensor]:
    return _accumulate("logaddexp", of_kind(x, "f"), constant(normalize_axis(axis, x.rank)))


@lowers("NonZero")
def non_zero(x: Tensor) -> list[Tensor]:
    return host("selection.non_zero", [x], [(INT64, [max(x.rank, 1), "count"])])


@lowers("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> list[Tensor]:
    x, axis = _along(x, axis)
    inputs = [x, reshape(of_kind(condition, "b"), [condition.size])]
    return host("selection.compress", inputs, [(x.dtype, _counted(x, axis))], axis=axis)


@lowers("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> list[Tensor]:
    x, axis = _along(x, axis)
    shapes: list[list[Dim | str]] = [["count"], [x.shape[axis]], ["count"]]
    results = [(x.dtype, _counted(x, axis)), *((INT64, shape) for shape in shapes)]
    return host("selection.unique", [x], results, axis=axis, ascending=sorted)


def _along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """No axis means all the elements in a row."""
    return (reshape(x, [x.size]), 0) if axis is None else (x, normalize_axis(axis, x.rank))


def _counted(x: Tensor, axis: int) -> list[Dim | str]:
    return [*x.shape[:axis], "count", *x.shape[axis + 1 :]]


@lowers("TopK")
def top_k(
    x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    """The results are always sorted, which `sorted=0` allows too."""
    axis, k = normalize_axis(axis, x.rank), reshape(k, [1])
    (count,) = lengths(k)
    guards().ordered(count, x.shape[axis], "k is {}, but the axis has only {} elements")
    shape = replaced(x.shape, axis, count)
    results = [(x.dtype, shape), (INT64, shape)]
    return host("selection.top_k", [of_kind(x, "iuf"), k], results, axis=axis, largest=largest)
