"""Decision trees as arrays, and their reduction to one kind of test: a key above a threshold.

Nodes may be shared, so a tree is any graph without cycles. All work is in NumPy, a level at a time,
since an ensemble can have millions of nodes.
"""

import dataclasses
import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import Array


class Mode(enum.IntEnum):
    """Numbered as TreeEnsemble does."""

    LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)


class Weights(NamedTuple):
    """Each gives `value` to `target` when a row reaches `leaf`."""

    leaf: Array
    target: Array
    value: Array


@dataclass(frozen=True)
class Trees:
    """An ensemble as a model states it. Arrays have an element for each node, leaves included."""

    roots: Array
    mode: Array
    feature: Array
    value: Array  # Its type is that in which features are compared.
    missing_is_true: Array
    children: Array  # [node, (if true, if false)]
    sets: Mapping[int, Array]
    weights: Weights


@dataclass(frozen=True)
class Splits:
    """An ensemble in which a row goes right wherever its key is above the threshold."""

    roots: Array
    is_leaf: Array
    feature: Array
    missing_goes_right: Array  # Then a NaN has the highest key, and otherwise the key 0.
    threshold: Array
    children: Array  # [node, (left, right)]


def order_keys(values: Array) -> Array:
    """Unsigned integers in the order of these floats. Both zeros have the same, and none is 0."""
    unsigned = np.dtype(f"u{values.itemsize}")
    middle, size = unsigned.type(1 << 8 * values.itemsize - 1), np.abs(values).view(unsigned)
    return np.asarray(np.where(values < 0, middle - size, middle + size))


def levels(roots: Array, is_leaf: Array, children: Array) -> list[Array]:
    """The nodes that can be reached, in groups that each come after those of all their parents."""
    parents, frontier = np.zeros(len(is_leaf), np.int64), np.unique(roots)
    seen = np.zeros(len(is_leaf), bool)

    def below(nodes: Array) -> tuple[Array, Array]:
        return np.unique(children[nodes[~is_leaf[nodes]]], return_counts=True)

    while frontier.size:
        seen[frontier] = True
        nodes, counts = below(frontier)
        parents[nodes] += counts
        frontier = nodes[~seen[nodes]]
    found, frontier = [], np.flatnonzero(seen & (parents == 0))
    while frontier.size:
        found.append(frontier)
        nodes, counts = below(frontier)
        parents[nodes] -= counts
        frontier = nodes[parents[nodes] == 0]
    if parents.any():
        raise ModelError("the nodes of a tree form a cycle")
    return found


def heights(by_level: list[Array], is_leaf: Array, children: Array) -> Array:
    height = np.zeros(len(is_leaf), np.int64)
    for nodes in reversed(by_level):
        branches = nodes[~is_leaf[nodes]]
        height[branches] = height[children[branches]].max(1) + 1
    return height


def to_splits(trees: Trees) -> Splits:
    """Nodes keep their numbers. Each test of membership becomes a binary search, in new nodes."""
    trees = _with_sets(trees) if np.isin(trees.mode, (Mode.EQ, Mode.NEQ)).any() else trees
    mode, keys = trees.mode, order_keys(trees.value)
    true_is_right = (mode == Mode.GT) | (mode == Mode.GTE)
    threshold = keys - ((mode == Mode.LT) | (mode == Mode.GTE))
    never = np.isnan(trees.value)
    threshold[never] = true_is_right[never] * keys.dtype.type(np.iinfo(keys.dtype).max - 1)
    splits = Splits(
        trees.roots,
        mode == Mode.LEAF,
        trees.feature,
        (trees.missing_is_true == true_is_right) & (mode != Mode.MEMBER),
        threshold,
        np.where(true_is_right[:, None], trees.children[:, ::-1], trees.children),
    )
    return _with_searches(splits, trees) if trees.sets else splits


def _with_sets(trees: Trees) -> Trees:
    """Turn tests of equality into tests of membership.

    Converters spell a set as a chain of such tests, each with its own copy of the subtree for
    members. A chain becomes one test.
    """
    unequal, equal = trees.mode == Mode.NEQ, np.isin(trees.mode, (Mode.EQ, Mode.NEQ))
    trees = dataclasses.replace(
        trees,
        mode=np.where(equal, Mode.MEMBER, trees.mode),
        missing_is_true=trees.missing_is_true & ~unequal,  # A NaN is unequal to everything.
        children=np.where(unequal[:, None], trees.children[:, ::-1], trees.children),
    )
    (yes, no), same = trees.children.T, _subtree_numbers(trees, equal)
    goes_on = equal & equal[no] & (trees.feature == trees.feature[no])
    goes_on &= same[yes] == same[yes[no]]

    last, chained = np.arange(len(no)), np.flatnonzero(goes_on)
    while chained.size:
        last[chained] = no[last[chained]]
        chained = chained[goes_on[last[chained]]]
    children = np.stack([yes, no[last]], 1)
    reached = np.concatenate(levels(trees.roots, trees.mode == Mode.LEAF, children))
    sets, missing = dict(trees.sets), trees.missing_is_true.copy()
    for head in reached[equal[reached]].tolist():
        chain = [head]
        while goes_on[chain[-1]]:
            chain.append(no[chain[-1]])
        sets[head], missing[head] = trees.value[chain], trees.missing_is_true[chain].any()
    return dataclasses.replace(trees, missing_is_true=missing, children=children, sets=sets)


def _subtree_numbers(trees: Trees, equal: Array) -> Array:
    """A number for each node, which two share only if their subtrees are alike."""
    count, is_leaf, weights = len(trees.mode), trees.mode == Mode.LEAF, trees.weights
    value, feature = trees.value.astype(np.float64), trees.feature.copy()
    value[weights.leaf], feature[weights.leaf] = weights.value, weights.target
    # Nodes that one value does not describe are like no other.
    lone = np.where(
        is_leaf, np.bincount(weights.leaf, minlength=count) != 1, trees.mode == Mode.MEMBER
    )
    kind = np.where(lone & ~equal, ~np.arange(count), trees.mode * 2 + trees.missing_is_true)
    by_level = levels(trees.roots, is_leaf, trees.children)
    height, nodes = heights(by_level, is_leaf, trees.children), np.concatenate(by_level)
    nodes = nodes[np.argsort(height[nodes], kind="stable")]
    numbers = np.arange(count)
    for part in np.split(nodes, np.flatnonzero(np.diff(height[nodes])) + 1):
        below = numbers[trees.children[part]] * ~is_leaf[part, None]
        traits = np.column_stack([kind[part], feature[part], value[part].view(np.int64), below])
        _, first, inverse = np.unique(traits.view("V40"), return_index=True, return_inverse=True)
        numbers[part] = part[first][inverse.ravel()]
    return numbers


def _with_searches(splits: Splits, trees: Trees) -> Splits:
    count = len(splits.is_leaf)
    added: list[tuple[int, int, int, int]] = []  # The feature, threshold and children of each.

    def search(feature: int, bounds: list[int], exits: list[int]) -> int:
        """The node that leads to the exit whose interval holds the key."""
        if not bounds:
            return exits[0]
        half = len(bounds) // 2
        left = search(feature, bounds[:half], exits[: half + 1])
        right = search(feature, bounds[half + 1 :], exits[half + 1 :])
        added.append((feature, bounds[half], left, right))
        return count + len(added) - 1

    threshold, children = splits.threshold.copy(), splits.children.copy()
    for node, members in trees.sets.items():
        inside, outside = trees.children[node].tolist()
        keys = np.unique(order_keys(members[~np.isnan(members)])).tolist()
        bounds = [bound for key in keys for bound in (key - 1, key)]
        exits = [outside, *[inside, outside] * len(keys)]
        if trees.missing_is_true[node] or not keys:
            bounds, exits = (
                [0, *bounds],
                [inside if trees.missing_is_true[node] else outside, *exits],
            )
        search(int(trees.feature[node]), bounds, exits)
        _, threshold[node], *children[node] = added.pop()
    new = np.array(added, np.uint64).reshape(-1, 4)
    return Splits(
        splits.roots,
        np.pad(splits.is_leaf, (0, len(new))),
        np.concatenate([splits.feature, new[:, 0].astype(np.int64)]),
        np.pad(splits.missing_goes_right, (0, len(new))),
        np.concatenate([threshold, new[:, 1].astype(threshold.dtype)]),
        np.concatenate([children, new[:, 2:].astype(np.int64)]),
    )
