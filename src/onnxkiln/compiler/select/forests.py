"""Lays an ensemble of trees out for the kernel, in the way that suits their shapes."""

import numpy as np

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import LONGEST_AXIS, Array, DType
from onnxkiln.compiler.kernels.forest import HALF_SCRATCH, MOST_TARGETS
from onnxkiln.compiler.select.products import target_isa
from onnxkiln.compiler.select.trees import Mode, Splits, Trees, Weights, heights, levels, to_splits
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import FREE_BYTES, MOST_GROWTH, Tensor, constant
from onnxkiln.compiler.tensor.expr import INT32, INT64, UINT32, Op
from onnxkiln.compiler.tensor.forest import (
    GROUP,
    MASK_BITS,
    MASK_VECTORS,
    Forest,
    MaskLayout,
    WalkLayout,
)
from onnxkiln.compiler.tensor.maths import bitcast, cast, where
from onnxkiln.compiler.tensor.movement import copy
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.tables import pick_columns

# Rough cycles: of one step of a walk, and of one element that a vector gathers.
_STEP_CYCLES, _GATHER_CYCLES = 1.6, 1.4
_TESTS_PER_WORD = 6  # Finishing a word of a mask takes about as long as this many tests.
_WIDEST_VECTOR = 16
_COMBINE: dict[Op, np.ufunc] = {Op.ADD: np.add, Op.MIN: np.minimum, Op.MAX: np.maximum}


def forest(x: Tensor, trees: Trees, targets: int, op: Op) -> Tensor:
    """`[row, target]`. A target that no leaf gives to has the identity of `op`."""
    weights, dtype = trees.weights, trees.value.dtype
    if not 0 < targets <= MOST_TARGETS:
        raise UnsupportedError(f"it has {targets} targets, and must have 1 to {MOST_TARGETS}")
    if weights.target.min(initial=0) < 0 or weights.target.max(initial=0) >= targets:
        raise ModelError(f"a leaf has a weight for a target outside the {targets} that there are")
    features = trees.feature[trees.mode != Mode.LEAF]
    if not 0 <= features.min(initial=0) <= features.max(initial=0) <= LONGEST_AXIS:
        raise ModelError("a node tests a feature whose number is negative, or too large")
    layout = _Layout(to_splits(trees), weights, targets, op, dtype)
    needed = int(layout.columns.max(initial=0)) // 2 + 1
    guards().ordered(needed, x.shape[1], "the trees need {} features, but there are {}")
    walk = layout.walk()
    keys = copy(cast(_keys(cast(x, dtype), layout.columns), walk.nodes.dtype))
    return Forest(keys, targets, dtype, op, walk, layout.masks(walk))


def _keys(x: Tensor, columns: Array) -> Tensor:
    """As `order_keys`, for each column: twice its feature, plus 1 if a NaN goes right."""
    unsigned = np.dtype(f"u{x.dtype.itemsize}")
    highest, middle = np.iinfo(unsigned).max, 1 << 8 * unsigned.itemsize - 1
    bits = bitcast(pick_columns(x, np.append(columns // 2, 0)), unsigned)
    size = bits & middle - 1
    is_missing = size > int(np.array(np.inf, x.dtype).view(unsigned))
    missing = constant(np.append(columns % 2, 0).astype(unsigned) * highest)
    keys = where(is_missing, missing, where(bits < middle, middle + size, middle - size))
    return keys & constant([highest] * len(columns) + [0], unsigned)


class _Layout:
    def __init__(
        self, splits: Splits, weights: Weights, targets: int, op: Op, dtype: DType
    ) -> None:
        self.splits, self.weights, self.targets = splits, weights, targets
        self.op, self.dtype = op, dtype
        self.levels = levels(splits.roots, splits.is_leaf, splits.children)
        self.branches = [nodes[~splits.is_leaf[nodes]] for nodes in self.levels]
        reached = np.concatenate(self.branches)
        self.column = np.zeros(len(splits.is_leaf), INT64)
        self.columns, self.column[reached] = np.unique(
            splits.feature[reached] * 2 + splits.missing_goes_right[reached], return_inverse=True
        )
        self.column[splits.is_leaf] = len(self.columns)
        self.roots, self.tree_targets = splits.roots, self._tree_targets()
        if self.tree_targets is not None:
            order = np.argsort(self.tree_targets, kind="stable")
            self.roots, self.tree_targets = self.roots[order], self.tree_targets[order]

    def _tree_targets(self) -> Array | None:
        """The one target of each tree, or None if some tree has several."""
        splits, weights = self.splits, self.weights
        low, high = (np.full(len(splits.is_leaf), start) for start in (self.targets, 0))
        np.minimum.at(low, weights.leaf, weights.target)
        np.maximum.at(high, weights.leaf, weights.target)
        for nodes in reversed(self.branches):
            below = splits.children[nodes]
            low[nodes], high[nodes] = low[below].min(1), high[below].max(1)
        return None if (low < high)[splits.roots].any() else high[splits.roots]

    def _filled(self, size: int, places: Array) -> Array:
        """An array with the weights at their places."""
        values = np.full(size, expr.identity(self.op, self.dtype), self.dtype)
        _COMBINE[self.op].at(values, places, self.weights.value.astype(self.dtype))
        return values

    def _leaf_words(self) -> tuple[Array, Tensor | None]:
        """What each node holds as a leaf, with one more that has no weights, and any vectors."""
        weights, count = self.weights, len(self.splits.is_leaf) + 1
        if self.tree_targets is not None:
            return self._filled(count, weights.leaf).view(f"u{self.dtype.itemsize}"), None
        numbers = np.zeros(count, INT64)
        numbers[weights.leaf] = 1
        numbers *= np.cumsum(numbers)
        size = (int(numbers.max()) + 1) * self.targets + _WIDEST_VECTOR
        if size > min(MOST_GROWTH * len(weights.leaf) + FREE_BYTES // 4, 2**31):
            raise UnsupportedError("its leaves have weights for too few of its many targets")
        places = numbers[weights.leaf] * self.targets + weights.target
        return numbers, constant(self._filled(size, places))

    def walk(self) -> WalkLayout:
        splits, count = self.splits, len(self.splits.is_leaf)
        # Each branch has a pair of slots for its children. So has each root, for itself, and last
        # comes a leaf without weights. Pairs lie tree by tree, and in a tree level by level.
        roots, branches = np.append(self.roots, count), np.concatenate(self.branches)
        tree = np.zeros(count, INT64)
        tree[self.roots] = np.arange(len(self.roots))
        for nodes in self.branches:
            tree[splits.children[nodes]] = tree[nodes, None]
        order = np.argsort(np.append(np.arange(len(roots)), tree[branches]), kind="stable")
        pairs = np.concatenate([np.stack([roots, roots], 1), splits.children[branches]])
        first_slot = 2 * np.argsort(order)
        left = np.zeros(count + 1, INT64)
        left[branches] = first_slot[len(roots) :]

        slots = pairs[order].ravel()
        is_leaf = np.append(splits.is_leaf, True)[slots]
        distance = np.where(is_leaf, 0, left[slots] - np.arange(len(slots)))
        leaf_words, vectors = self._leaf_words()
        is_narrow = max(np.abs(distance).max() * 2, len(self.columns)) < 2**16
        size = self.dtype.itemsize if is_narrow else 8
        table = np.empty((len(slots), 2), f"u{size}")
        tests = np.append(splits.threshold, splits.threshold.dtype.type(0))
        table[:, 0] = np.where(is_leaf, leaf_words[slots].astype(table.dtype), tests[slots])
        halves = table.view(f"u{size // 2}")
        halves[:, 2], halves[:, 3] = np.append(self.column, len(self.columns))[slots], distance

        depths = np.append(heights(self.levels, splits.is_leaf, splits.children)[self.roots], 0)
        members, group_targets = self._groups()
        depths = depths[members].max(1)
        groups = np.column_stack([depths, group_targets, first_slot[: len(roots)][members]])
        cycles = int(GROUP * (_STEP_CYCLES * depths[:-1] + 2).sum())
        return WalkLayout(constant(groups), constant(table), vectors, int(depths.max()), cycles)

    def _groups(self) -> tuple[Array, Array]:
        """The trees of each group, filled up with the tree after the last, and its target."""
        count = len(self.roots)
        targets = np.zeros(count, INT64) if self.tree_targets is None else self.tree_targets
        parts = np.split(np.arange(count), np.flatnonzero(np.diff(targets)) + 1)
        padded = [np.pad(part, (0, -len(part) % GROUP), constant_values=count) for part in parts]
        members = np.concatenate([*padded, [count] * GROUP]).reshape(-1, GROUP)
        return members, np.append(targets, 0)[members[:, 0]]

    def masks(self, walk: WalkLayout) -> MaskLayout | None:
        """The layout for vectors of rows, if it fits and is the faster for a full block."""
        splits, lanes = self.splits, target_isa().lanes
        block, columns = MASK_VECTORS * lanes, len(self.columns) + 1
        fits = max(columns, self.targets + _WIDEST_VECTOR) * block * 4 <= HALF_SCRATCH
        if self.tree_targets is None or walk.nodes.dtype != UINT32 or not fits:
            return None
        leaves = np.ones(len(splits.is_leaf), INT64)  # Below each node, with shared ones repeated.
        for nodes in reversed(self.branches):
            leaves[nodes] = np.minimum(leaves[splits.children[nodes]].sum(1), 2**31)
        roots = self.roots
        words = -(-leaves[roots] // MASK_BITS)
        tests = int(leaves[roots].sum() + _TESTS_PER_WORD * words.sum())
        test_cycles = 6 if lanes == _WIDEST_VECTOR else 4
        cycles = int(tests * test_cycles + (len(roots) + columns) * block * _GATHER_CYCLES)
        if cycles >= walk.cycles * block:
            return None

        nodes, firsts = self._unfolded(roots, leaves, MASK_BITS * (np.cumsum(words) - words))
        is_leaf, values = splits.is_leaf[nodes], np.zeros(MASK_BITS * words.sum(), self.dtype)
        values[firsts[is_leaf]] = self._filled(len(leaves), self.weights.leaf)[nodes[is_leaf]]
        nodes, firsts = nodes[~is_leaf], firsts[~is_leaf]
        test, word, kept = _cleared(firsts, firsts + leaves[splits.children[nodes, 0]])
        # Reversing each tree's words is its own inverse: it also gives each word's place.
        mirrored = np.repeat(2 * np.cumsum(words) - words - 1, words) - np.arange(words.sum())
        nodes, listed = nodes[test], np.argsort(mirrored[word], kind="stable")
        rows = [self.column[nodes] * block, splits.threshold[nodes] ^ np.uint32(2**31), kept]
        ends = np.cumsum(np.bincount(mirrored[word], minlength=len(mirrored)))
        return MaskLayout(
            constant(np.cumsum(np.bincount(self.tree_targets, minlength=self.targets))),
            constant(np.cumsum(words)),
            constant(np.column_stack([ends, mirrored * MASK_BITS]), INT32),
            constant(np.column_stack(rows)[listed].astype(INT32)),
            constant(values),
            cycles,
        )

    def _unfolded(self, roots: Array, leaves: Array, firsts: Array) -> tuple[Array, Array]:
        """Each node once for every path to it, and the number of its leftmost leaf."""
        found = [(roots, firsts)]
        while (inner := ~self.splits.is_leaf[found[-1][0]]).any():
            (left, right), starts = self.splits.children[found[-1][0][inner]].T, found[-1][1][inner]
            found.append((np.append(left, right), np.append(starts, starts + leaves[left])))
        nodes, starts = map(np.concatenate, zip(*found, strict=True))
        return nodes, starts


def _cleared(firsts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """For ranges of leaves, and each word that one touches: the range, the word, its other bits."""
    counts = (ends - 1) // MASK_BITS - firsts // MASK_BITS + 1
    ranges = np.repeat(np.arange(len(firsts)), counts)
    words = np.arange(len(ranges)) + (firsts // MASK_BITS - np.cumsum(counts) + counts)[ranges]
    first, end = (np.clip(at[ranges] - words * MASK_BITS, 0, MASK_BITS) for at in (firsts, ends))
    return ranges, words, ~((1 << MASK_BITS - first) - (1 << MASK_BITS - end))
