"""Operators that read, make or change shapes."""

from collections.abc import Sequence

from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor import movement
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.maths import from_sizes
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import sizes
from onnxkiln.graph.shape_rules import normalize_axes, normalize_axis, reshaped


@lowers("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@lowers("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_sizes(x.shape[start:end])


@lowers("Reshape", since=5)
def reshape(x: Tensor, target: Tensor, *, allowzero: int = 0) -> Tensor:
    return movement.reshape(x, reshaped(guards(), x.shape, sizes(target), bool(allowzero)))


@lowers("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return movement.transpose(x, list(reversed(range(x.rank)) if perm is None else perm))


@lowers("Unsqueeze")
def unsqueeze(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return movement.unsqueeze(x, *normalize_axes(axes, x.rank + len(axes)))


@lowers("Concat", since=4)
def concat(*parts: Tensor, axis: int) -> Tensor:
    return movement.concat(parts, normalize_axis(axis, parts[0].rank))
