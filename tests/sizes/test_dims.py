import itertools
import operator
import random

import pytest

from onnxkiln.graph.operators.shape_rules import broadcast_shapes, reshaped, sliced
from onnxkiln.sizes import dims
from onnxkiln.sizes.guards import Guards, ShapeError

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
    (dims.is_less, lambda a, b: int(a < b)),
    (dims.is_equal, lambda a, b: int(a == b)),
]


def test_random_formulas_evaluate_like_plain_integers():
    rng = random.Random(0)
    n, m = dims.Symbol("n"), dims.Symbol("m", low=1)
    i, j = dims.Symbol("i", extent=m.dim), dims.Symbol("j", extent=4)
    points = [
        {n: a, m: b, i: c % b, j: c % 4} for a in (0, 1, 7, 64) for b in (1, 6) for c in (0, 3, 5)
    ]
    for _ in range(300):
        pool = [(s.dim, [point[s] for point in points]) for s in (n, m, i, j)]
        pool += [(c, [c] * len(points)) for c in (-3, 1, 4, 8)]
        divisors = [pool[1], pool[6], pool[7]]
        for _ in range(8):
            if rng.random() < 0.4:
                ours = theirs = rng.choice([operator.floordiv, operator.mod])
                (a, left), (b, right) = rng.choice(pool[-3:]), rng.choice(divisors)
            else:
                ours, theirs = rng.choice(OPERATIONS)
                (a, left), (b, right) = rng.choice(pool), rng.choice(pool)
            formula, expected = ours(a, b), list(map(theirs, left, right))
            assert [dims.substitution(point)(formula) for point in points] == expected
            low, high = dims.bounds(formula)
            assert low <= min(expected) and max(expected) <= high
            pool.append((formula, expected))


def test_splitting_an_index_and_joining_it_cancels():
    height, width = dims.symbol("height"), dims.symbol("width")
    y, x = dims.Symbol("y", extent=height).dim, dims.Symbol("x", extent=width).dim
    flat = y * width + x
    assert (flat // width, flat % width, flat // (height * width)) == (y, x, 0)


def test_two_unknown_sizes_are_not_taken_for_equal():
    a, b = dims.Symbol("size"), dims.Symbol("size")
    guards = Guards()
    (size,) = broadcast_shapes(guards, (a.dim,), (b.dim,))
    (guard,) = guards.recorded
    assert dims.substitution({a: 1, b: 0})(size) == 0
    assert dims.substitution({a: 5, b: 1})(size) == 5
    assert dims.substitution({a: 2, b: 3})(guard.holds) == 0


def test_slices_of_a_free_axis_match_python():
    n = dims.Symbol("n")
    limits = [-(2**63), -4, -1, 0, 2, 512, 2**63 - 1]
    for start, end, step in itertools.product(limits, limits, [1, 2, -1, -3]):
        first, count = sliced(n.dim, start, end, step)
        for size in (0, 1, 5, 600):
            if step < 0 and start < -size:
                continue  # ONNX starts at index 0 here, where Python takes nothing.
            at = dims.substitution({n: size})
            taken = [at(first) + step * k for k in range(at(count))]
            assert taken == list(range(size))[start:end:step]


def test_a_reshape_that_can_never_fit_is_refused():
    with pytest.raises(ShapeError, match="6 elements"):
        reshaped(Guards(), (2, 3), (4, -1))
