"""The three tree ensembles."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import Array, DType
from onnxkiln.compiler.lowering.operators.ml.scores import (
    TRANSFORMS,
    as_rows,
    best_label,
    binary_label,
    both_classes,
    lowers_ml,
    table_of,
    transformed,
)
from onnxkiln.compiler.select.forests import forest
from onnxkiln.compiler.select.trees import Mode, Trees, Weights
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT32, FLOAT64, INT64, Op
from onnxkiln.compiler.tensor.maths import cast, equal, where

_MODES = {mode.name if mode is Mode.LEAF else f"BRANCH_{mode.name}": mode for mode in Mode}
_AGGREGATES = {"AVERAGE": Op.ADD, "SUM": Op.ADD, "MIN": Op.MIN, "MAX": Op.MAX}
_Leaves = tuple[Sequence[int], Sequence[int], Sequence[int], Array]


def _listed_trees(
    leaves: _Leaves,
    *,
    nodes_treeids: Sequence[int],
    nodes_nodeids: Sequence[int],
    nodes_modes: Sequence[str],
    nodes_featureids: Sequence[int],
    nodes_truenodeids: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_values: Sequence[float] = (),
    nodes_values_as_tensor: Tensor | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Sequence[float] = (),
    nodes_hitrates_as_tensor: Tensor | None = None,
) -> Trees:
    """Trees whose nodes go by a tree id and a node id. `leaves` are those, targets and weights."""
    values = _numbers(nodes_values, nodes_values_as_tensor, leaves[3].dtype)
    missing = nodes_missing_value_tracks_true or np.zeros(len(values), bool)
    links = nodes_truenodeids, nodes_falsenodeids
    _check_lengths(nodes_treeids, nodes_nodeids, nodes_modes, nodes_featureids, values, *links)
    _check_lengths(values, missing)
    _check_lengths(*leaves)
    if unknown := set(nodes_modes) - (_MODES.keys() - {"BRANCH_MEMBER"}):
        raise ModelError(f'a node has the unknown mode "{min(unknown)}"')
    modes = np.fromiter(map(_MODES.__getitem__, nodes_modes), INT64, len(values))

    trees = np.array(nodes_treeids, INT64)
    names = (trees << 32) + np.array(nodes_nodeids, INT64)
    order = np.argsort(names, kind="stable")
    if not np.diff(names[order]).all():
        raise ModelError("two nodes of a tree have the same id")

    def find(tree_ids: Array, node_ids: Array) -> Array:
        wanted = (tree_ids << 32) + node_ids
        found: Array = order.take(np.searchsorted(names[order], wanted), mode="clip")
        if (names[found] != wanted).any():
            raise ModelError("a node or a weight refers to a node that does not exist")
        return found

    children, branches = np.zeros((len(values), 2), INT64), modes != Mode.LEAF
    children[branches] = find(trees[branches, None], np.array(links, INT64).T[branches])
    tree_ids, node_ids, targets = (np.array(each, INT64) for each in leaves[:3])
    nodes = find(tree_ids, node_ids)
    weights = Weights(*(each[~branches[nodes]] for each in (nodes, targets, leaves[3])))
    roots = np.sort(np.unique(trees, return_index=True)[1])
    features = np.array(nodes_featureids, INT64)
    return Trees(roots, modes, features, values, np.array(missing, bool), children, {}, weights)


@lowers_ml("TreeEnsembleRegressor", attributes_of=_listed_trees)
def tree_regressor(
    x: Tensor,
    *,
    n_targets: int,
    target_treeids: Sequence[int],
    target_nodeids: Sequence[int],
    target_ids: Sequence[int],
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Tensor | None = None,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Tensor | None = None,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **nodes: Any,
) -> Tensor:
    weights = _numbers(target_weights, target_weights_as_tensor, dtype := _working_type(x))
    trees = _listed_trees((target_treeids, target_nodeids, target_ids, weights), **nodes)
    scores = _aggregated(x, trees, n_targets, aggregate_function)
    scores = _plus(scores, _numbers(base_values, base_values_as_tensor, dtype))
    return cast(transformed(scores, post_transform), FLOAT32)


@lowers_ml("TreeEnsembleClassifier", attributes_of=_listed_trees)
def tree_classifier(
    x: Tensor,
    *,
    class_treeids: Sequence[int],
    class_nodeids: Sequence[int],
    class_ids: Sequence[int],
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Tensor | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    base_values: Sequence[float] = (),
    base_values_as_tensor: Tensor | None = None,
    post_transform: str = "NONE",
    **nodes: Any,
) -> tuple[Tensor, Tensor]:
    weights = _numbers(class_weights, class_weights_as_tensor, dtype := _working_type(x))
    trees = _listed_trees((class_treeids, class_nodeids, class_ids, weights), **nodes)
    labels = table_of(classlabels_int64s, classlabels_strings)
    base, scored = _numbers(base_values, base_values_as_tensor, dtype), set(class_ids)
    if len(labels) == 2 and scored == {0}:
        label, scores = _binary(x, trees, labels, base, post_transform)
    elif len(labels) > 2 or len(scored) == 2:
        totals = _plus(_aggregated(x, trees, len(labels), "SUM"), base)
        contenders = totals
        if not len(base) and len(scored) < len(labels):  # A class without a score cannot win.
            contenders = where(constant(np.isin(range(len(labels)), [*scored])), totals, -np.inf)
        label, scores = best_label(contenders, labels), transformed(totals, post_transform)
    else:
        raise UnsupportedError("the standard does not say what this form of one score means")
    return label, cast(scores, FLOAT32)


def _binary(
    x: Tensor, trees: Trees, labels: Array, base: Array, transform: str
) -> tuple[Tensor, Tensor]:
    """Two classes and one score: a margin, if it is for LOGISTIC or some weight is negative."""
    score = _plus(_aggregated(x, trees, 1, "SUM"), base)
    is_probability = transform != "LOGISTIC" and bool((trees.weights.value >= 0).all())
    label = binary_label(score > (0.5 if is_probability else 0), labels)
    return label, both_classes(score, transform, is_probability=is_probability)


@lowers_ml("TreeEnsemble", since=5)
def tree_ensemble(
    x: Tensor,
    *,
    n_targets: int,
    tree_roots: Sequence[int],
    nodes_modes: Tensor,
    nodes_featureids: Sequence[int],
    nodes_splits: Tensor,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Tensor,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Tensor | None = None,
    membership_values: Tensor | None = None,
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    dtype, modes = _working_type(x), value(nodes_modes).astype(INT64).ravel()
    splits, weights = (_numbers((), each, dtype) for each in (nodes_splits, leaf_weights))
    count, missing = len(modes), nodes_missing_value_tracks_true or np.zeros(len(modes), bool)
    links, ends = (nodes_truenodeids, nodes_falsenodeids), (nodes_trueleafs, nodes_falseleafs)
    _check_lengths(modes, nodes_featureids, splits, missing, *links, *ends)
    _check_lengths(leaf_targetids, weights)
    if not (0 <= aggregate_function < len(_AGGREGATES) and 0 <= post_transform < len(TRANSFORMS)):
        raise ModelError("its aggregate_function or its post_transform is unknown")
    if modes.min() < 0 or modes.max() >= Mode.LEAF:
        raise ModelError("a node has an unknown mode")
    children, to_leaf, roots = (
        np.array(links).T,
        np.array(ends, bool).T,
        np.array(tree_roots, INT64),
    )
    is_valid = (children >= 0) & (children < np.where(to_leaf, len(weights), count))
    if not (is_valid.all() and roots.size and roots.min() >= 0 and roots.max() < count):
        raise ModelError("a root or a child refers to a node that does not exist")

    def with_leaves(array: Any, fill: int = 0) -> Array:
        array = np.asarray(array)
        return np.concatenate([array, np.full((len(weights), *array.shape[1:]), fill, array.dtype)])

    trees = Trees(
        roots,
        with_leaves(modes, Mode.LEAF),
        with_leaves(nodes_featureids),
        with_leaves(splits),
        with_leaves(missing).astype(bool),
        with_leaves(children + count * to_leaf),
        _sets(np.flatnonzero(modes == Mode.MEMBER), _numbers((), membership_values, dtype)),
        Weights(count + np.arange(len(weights)), np.array(leaf_targetids, INT64), weights),
    )
    scores = _aggregated(x, trees, n_targets, list(_AGGREGATES)[aggregate_function])
    return cast(transformed(scores, TRANSFORMS[post_transform]), x.dtype)


def _sets(nodes: Array, members: Array) -> dict[int, Array]:
    """A NaN ends each set."""
    sets = np.split(members, np.flatnonzero(np.isnan(members)) + 1)
    sets = sets if sets[-1].size else sets[:-1]
    if len(sets) != len(nodes):
        raise ModelError(f"{len(nodes)} nodes test membership, but there are {len(sets)} sets")
    return dict(zip(nodes.tolist(), sets, strict=True))


def _aggregated(x: Tensor, trees: Trees, targets: int, function: str) -> Tensor:
    if (op := _AGGREGATES.get(function)) is None:
        raise ModelError(f'aggregate_function is "{function}", not one of {", ".join(_AGGREGATES)}')
    totals = forest(as_rows(x), trees, targets, op)
    if op is not Op.ADD:
        return where(equal(totals, expr.identity(op, totals.dtype)), 0, totals)
    return totals / len(trees.roots) if function == "AVERAGE" else totals


def _plus(scores: Tensor, base: Array) -> Tensor:
    if len(base) not in (0, scores.shape[1]):
        raise UnsupportedError(f"it has {len(base)} base values for {scores.shape[1]} scores")
    return scores + constant(base) if len(base) else scores


def _working_type(x: Tensor) -> DType:
    return FLOAT64 if x.dtype == FLOAT64 else FLOAT32


def _numbers(listed: Sequence[float], tensor: Tensor | None, dtype: DType) -> Array:
    return np.array(listed if tensor is None else value(tensor), dtype).ravel()


def _check_lengths(*lists: Sequence[Any] | Array) -> None:
    if len(lengths := set(map(len, lists))) > 1 or 0 in lengths:
        raise ModelError(
            "the lists that describe its nodes or leaves are empty or of unequal length"
        )
