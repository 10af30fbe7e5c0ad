"""Linear models and support vector machines. All work in float32."""

import itertools
from collections.abc import Sequence

import numpy as np

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import Array
from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.operators.ml.scores import (
    as_rows,
    best_label,
    both_classes,
    lowers_ml,
    table_of,
    transformed,
)
from onnxkiln.compiler.tensor.control import repeat
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, Op
from onnxkiln.compiler.tensor.maths import (
    cast,
    clip,
    equal,
    positions,
    real,
    reduce,
    scalar,
    sigmoid,
    where,
)
from onnxkiln.compiler.tensor.movement import (
    concat,
    copy,
    full,
    reshape,
    squeeze,
    take,
    unsqueeze,
    with_shape,
)
from onnxkiln.compiler.tensor.sizes import size
from onnxkiln.compiler.tensor.tables import pick_columns
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim

_MOST_SWEEPS = 100
_Turn = tuple[Dim, Sequence[Tensor], Sequence[Tensor]]


def _matrix(values: Sequence[float], rows: int, name: str) -> Array:
    if rows <= 0 or not values or len(values) % rows:
        raise ModelError(f"its {len(values)} {name} do not make {rows} rows")
    return np.array(values, FLOAT32).reshape(rows, -1)


def _features(x: Tensor, weights: Array) -> Tensor:
    x = cast(as_rows(x), FLOAT32)
    return with_shape(x, (x.shape[0], weights.shape[1]), "the input")


def _affine(x: Tensor, weights: Array, intercepts: Sequence[float]) -> Tensor:
    scores = matmul(_features(x, weights), constant(weights.T))
    return scores + constant(intercepts, FLOAT32) if intercepts else scores


@lowers_ml("LinearRegressor")
def linear_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Tensor:
    if len(intercepts) not in (0, targets):
        raise UnsupportedError(f"it has {len(intercepts)} intercepts for {targets} targets")
    scores = _affine(x, _matrix(coefficients, targets, "coefficients"), intercepts)
    return transformed(scores, post_transform)


@lowers_ml("LinearClassifier")
def linear_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = table_of(classlabels_ints, classlabels_strings)
    weights = _matrix(coefficients, len(intercepts) or len(labels), "coefficients")
    if len(weights) == 1:
        if len(labels) != 2:
            raise UnsupportedError("the standard does not say what this form of one score means")
        weights, intercepts = np.concatenate([-weights, weights]), [-intercepts[0], *intercepts]
    scores = _affine(x, weights, intercepts)
    return best_label(scores, labels), transformed(scores, post_transform)


def _kernel(x: Tensor, vectors: Array, kind: str, parameters: Sequence[float]) -> Tensor:
    """`[row, support vector]`."""
    if len(parameters) not in (0, 3):
        raise ModelError("kernel_params must hold gamma, coef0 and the degree")
    x, (gamma, offset, degree) = _features(x, vectors), parameters or (0.0, 0.0, 0.0)
    by_feature = constant(np.ascontiguousarray(vectors.T))
    if kind == "RBF":
        # As a matrix product, the distances between near points would drown in rounding.
        apart = unsqueeze(x, 2) - by_feature
        distances = copy(squeeze(reduce(Op.ADD, apart * apart, [1]), 1))
        return real("exp", distances * -gamma)
    products = matmul(x, by_feature)
    match kind:
        case "LINEAR":
            return products
        case "SIGMOID":
            return real("tanh", products * gamma + offset)
        case "POLY":
            base = products * gamma + offset
            if degree in (2, 3):
                return base * base if degree == 2 else base * base * base
            return real("pow", base, degree)
    raise ModelError(f'kernel_type is "{kind}", not LINEAR, POLY, RBF or SIGMOID')


@lowers_ml("SVMRegressor")
def svm_regressor(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    n_supports: int = 0,
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    if post_transform != "NONE":
        raise UnsupportedError("runtimes do not agree on its post_transform")
    if n_supports:
        vectors = _matrix(support_vectors, n_supports, "support vectors' values")
        x = _kernel(x, vectors, kernel_type, kernel_params)
    scores = _affine(x, _matrix(coefficients, 1, "coefficients"), rho[:1])
    return where(scores > 0, constant(1, FLOAT32), -1) if one_class else scores


@lowers_ml("SVMClassifier")
def svm_classifier(
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    vectors_per_class: Sequence[int] = (),
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
) -> tuple[Tensor, Tensor]:
    labels = table_of(classlabels_ints, classlabels_strings)
    if not sum(vectors_per_class):
        weights = _matrix(coefficients, len(labels), "coefficients")
        scores = _affine(x, weights, rho[:1])
        return best_label(scores, labels), transformed(scores, post_transform)

    pairs = np.array([*itertools.combinations(range(len(labels)), 2)])
    if len(vectors_per_class) != len(labels) or min(vectors_per_class) < 0 or not len(pairs):
        raise ModelError("it needs two classes or more, and a count of vectors for each")
    if len(rho) != len(pairs) or len(prob_a) != len(prob_b) or len(prob_a) not in (0, len(pairs)):
        raise ModelError("rho, prob_a and prob_b need a value for each pair of classes")
    vectors = _matrix(support_vectors, sum(vectors_per_class), "support vectors' values")
    weights = _matrix(coefficients, len(labels) - 1, "coefficients")
    if weights.shape[1] != len(vectors):
        raise ModelError("each support vector needs a coefficient for each other class")
    kernel = _kernel(x, vectors, kernel_type, kernel_params)
    scores = _pair_scores(kernel, weights, vectors_per_class, pairs) + constant(rho, FLOAT32)

    wins = _by_class(cast(scores > 0, INT32), pairs, len(labels))
    label = best_label(squeeze(reduce(Op.ADD, wins, [2]), 2), labels)
    if prob_a:
        odds = scores * constant(prob_a, FLOAT32) + constant(prob_b, FLOAT32)
        chances = _by_class(clip(sigmoid(-odds), 1e-7, 1 - 1e-7), pairs, len(labels))
        return label, transformed(_coupled(chances), post_transform)
    if len(pairs) > 1:
        return label, transformed(scores, post_transform)
    return label, both_classes(scores, post_transform, is_probability=post_transform != "NONE")


def _pair_scores(kernel: Tensor, weights: Array, counts: Sequence[int], pairs: Array) -> Tensor:
    """`[row, pair]`, from the vectors of each pair's two classes."""
    if len(pairs) == 1:
        return matmul(kernel, constant(weights.T))
    starts = np.cumsum([0, *counts]).tolist()
    parts = [
        matmul(take(kernel, 1, start, count), constant(weights[:, start : start + count].T))
        for start, count in zip(starts, counts, strict=False)
    ]
    against, others, (first, second) = concat(parts, 1), len(weights), pairs.T
    halves = first * others + second - 1, second * others + first
    return pick_columns(against, halves[0]) + pick_columns(against, halves[1])


def _by_class(shares: Tensor, pairs: Array, classes: int) -> Tensor:
    """`[row, class, opponent]`, from the share of each pair that its first class wins."""
    places = np.zeros((classes, classes), np.int64)
    places[tuple(pairs.T)] = np.arange(len(pairs))
    square = reshape(
        pick_columns(shares, (places + places.T).ravel()), (shares.shape[0], *places.shape)
    )
    own, other = (positions(square.shape, axis) for axis in (1, 2))
    return where(own < other, square, where(own > other, 1 - square, 0))


def _coupled(chances: Tensor) -> Tensor:
    """Probabilities from the chances of pairs, by the second method of Wu, Lin and Weng (2004).

    It is an iteration that libsvm stops early, so each row must stop at the same sweep as there.
    """
    rows, classes, _ = chances.shape
    assert isinstance(classes, int)
    own, other = (positions(chances.shape, axis) for axis in (1, 2))
    losses = where(equal(own, other), 0, 1 - chances)
    diagonal = reduce(Op.ADD, losses * losses, [2])
    q = copy(where(equal(own, other), diagonal, -(chances * losses)))

    def mean(p: Tensor, qp: Tensor) -> Tensor:
        return reduce(Op.ADD, p * qp, [1])

    def sweep(_: Dim, carried: Sequence[Tensor]) -> _Turn:
        (p,) = carried
        qp = squeeze(reduce(Op.ADD, q * unsqueeze(p, 1), [2]), 2)
        active = reduce(Op.MAX, abs(qp - mean(p, qp)), [1]) >= 0.005 / classes

        def improve(turn: Dim, state: Sequence[Tensor]) -> _Turn:
            p, qp = state
            at = dims.minimum(turn, classes - 1)
            row = squeeze(take(q, 1, at, 1), 1)
            step = where(active, (mean(p, qp) - take(qp, 1, at, 1)) / take(row, 1, at, 1), 0)
            moved = p + where(equal(positions(p.shape, 1), scalar(at)), step, 0)
            return 1, [moved / (1 + step), (qp + step * row) / (1 + step)], []

        going = size(reduce(Op.MAX, cast(active, INT32), [0]))
        return going, repeat(classes, going, [p, qp], improve)[:1], []

    return repeat(_MOST_SWEEPS, 1, [full((rows, classes), 1 / classes, FLOAT32)], sweep)[0]
