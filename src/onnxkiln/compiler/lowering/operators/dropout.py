"""Dropout, which does nothing outside training."""

from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.control import branch, host
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import BOOL
from onnxkiln.compiler.tensor.maths import cast, from_sizes, where
from onnxkiln.compiler.tensor.movement import full, reshape
from onnxkiln.compiler.tensor.sizes import size


@lowers("Dropout", since=7)
def dropout_by_attribute(x: Tensor, *, ratio: float = 0.5, opset: int) -> list[Tensor]:
    return [x, full(x.shape, 1, x.dtype if opset < 10 else BOOL)]


@lowers("Dropout", since=12)
def dropout(
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int | None = None,
) -> list[Tensor]:
    def train() -> list[Tensor]:
        share = constant(0.5) if ratio is None else reshape(of_kind(ratio, "f"), ())
        inputs = [from_sizes(x.shape), share]
        (kept,) = host("random.dropout_mask", inputs, [(BOOL, x.shape)], seed=seed, state={})
        return [where(kept, x / (1 - cast(share, x.dtype)), 0), kept]

    test = 0 if training is None else size(training)
    return branch(test, train, lambda: [x, full(x.shape, True, BOOL)])
