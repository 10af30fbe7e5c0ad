"""What classifiers and regressors share: their input, their labels, and transforms of scores."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import Array
from onnxkiln.compiler.lowering.operators.normalization import softmax
from onnxkiln.compiler.lowering.operators.reductions import position_of
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import INT64, Op
from onnxkiln.compiler.tensor.maths import cast, exp, log, minimum, reduce, sigmoid, sqrt, where
from onnxkiln.compiler.tensor.movement import squeeze, unsqueeze
from onnxkiln.compiler.tensor.strings import string_numbers
from onnxkiln.compiler.tensor.tables import pick
from onnxkiln.graph.operators.ml import DOMAIN
from onnxkiln.sizes.guards import ShapeError

lowers_ml = functools.partial(lowers, domain=DOMAIN)

TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def as_rows(x: Tensor) -> Tensor:
    """`[row, feature]`. A vector is one row."""
    if of_kind(x, "fiu").rank not in (1, 2):
        raise ShapeError(f"the input must have rank 1 or 2, not {x.rank}")
    return unsqueeze(x, 0) if x.rank == 1 else x


def table_of(integers: Sequence[int], strings: Sequence[str], what: str = "labels") -> Array:
    if bool(integers) == bool(strings):
        raise ModelError(f"it must have {what} that are either integers or strings")
    return string_numbers(strings) if strings else np.array(integers, INT64)


def best_label(scores: Tensor, labels: Array) -> Tensor:
    if scores.shape[1] != len(labels):
        raise ModelError(f"it has {len(labels)} labels for {scores.shape[1]} classes")
    best = cast(position_of(Op.MAX, scores, 1, False), INT64)
    return pick(labels, minimum(squeeze(best, 1), len(labels) - 1))


def binary_label(is_second: Tensor, labels: Array) -> Tensor:
    return where(squeeze(is_second, 1), constant(labels[1]), constant(labels[0]))


def both_classes(score: Tensor, transform: str, *, is_probability: bool) -> Tensor:
    """The scores of two classes from that of the second. Only the logistic function applies."""
    if transform == "PROBIT" or transform not in TRANSFORMS:
        raise UnsupportedError(f"the standard does not say what {transform} of one score means")
    is_first = constant([True, False])
    if transform == "LOGISTIC":
        return sigmoid(where(is_first, -score, score))
    return where(is_first, 1 - score if is_probability else -score, score)


def transformed(scores: Tensor, transform: str) -> Tensor:
    if scores.shape[1] == 1 and transform in ("LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"):
        return scores
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return sigmoid(scores)
        case "SOFTMAX":
            return softmax(scores)
        case "SOFTMAX_ZERO":
            peak = reduce(Op.MAX, scores, [1])
            weights = where(abs(scores) > 1e-7, exp(scores - peak), scores * exp(-peak))
            return weights / reduce(Op.ADD, weights, [1])
        case "PROBIT":
            return _probit(scores)
    raise ModelError(f'post_transform is "{transform}", not one of {", ".join(TRANSFORMS)}')


def _probit(p: Tensor) -> Tensor:
    """By Winitzki's approximation of the inverse of erf, as in the standard's reference."""
    x, a = 2 * p - 1, 0.147
    logarithm = log((1 - x) * (1 + x))
    half = 2 / (3.14159 * a) + 0.5 * logarithm
    size = sqrt(sqrt(half * half - logarithm * (1 / a)) - half) * math.sqrt(2)
    return where(x < 0, -size, size)
