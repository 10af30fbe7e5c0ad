"""If and Loop, whose subgraphs are random too."""

import numpy as np
from onnx import helper

from tests.differential.sketch import FLOAT, require, type_code
from tests.differential.steps import arithmetic, indexing, layers, movement
from tests.differential.steps.registry import STEPS, grow, step

# Steps that stay valid when a loop changes the numbers.
_IN_A_LOOP = [
    *[arithmetic.unary, arithmetic.binary, arithmetic.binary, arithmetic.softmax],
    *[movement.transpose, movement.concat, movement.take_slice, layers.product, indexing.gather],
]


def _condition(g, x):
    form = g.choose("input", "input", "size", "constant")
    if form == "size" and x.rank:
        return g.op(
            g.choose("Less", "Equal"), movement.size_of(g, x, g.axis(x)), [g.choose(1, 3, 8)]
        )
    first = g.choose(True, False)
    return g.constant(first) if form == "constant" else g.given([first, not first])


def _result(g, test):
    """The latest value that passes, as a subgraph's own."""
    found = g.pick(test)
    require(found)
    return g.op("Identity", found)


def _branch_in_a_loop(g):
    return branch(g, _IN_A_LOOP)


@step(3)
def branch(g, steps=STEPS):
    x = g.tensor()
    condition, graphs, likes = _condition(g, x), {}, []
    for side in ("then_branch", "else_branch"):
        with g.subgraph() as nodes:
            g.values.append(x)
            grow(g, g.choose(1, 0, 2), steps)
            likes = likes or [g.pick() for _ in range(g.choose(1, 2))]
            results = [
                _result(g, lambda y, like=like: (y.dtype, y.rank) == (like.dtype, like.rank))
                for like in likes
            ]
            require(g.opset >= 11 or [y.shape for y in results] == [y.shape for y in likes])
        graphs[side] = helper.make_graph(nodes, g.new_name(side), [], [y.info() for y in results])
    return g.op("If", condition, outputs=len(likes), **graphs)


@step(3)
def loop(g):
    starts = [g.floats(range(1, 4))]
    starts += [g.shaped(starts[0].shape)] * g.choose(0, 1)
    grows, stacks = g.one_in(4), g.one_in(2)
    with g.subgraph() as nodes:
        turn, going = (g.placeholder("b", [first] * 2) for first in (np.int64(0), True))
        carried = [g.placeholder("b", start.arrays) for start in starts]
        g.values += carried
        if g.one_in(2):
            g.op("Add", carried[0], g.op("Cast", turn, to=type_code(FLOAT)))
        grow(g, g.choose(1, 2), [*_IN_A_LOOP, _branch_in_a_loop])
        following = [
            _result(g, lambda y: (y.dtype, y.shape) == (FLOAT, starts[0].shape)) for _ in starts
        ]
        stacked = [g.op("Identity", g.pick())] if stacks and not grows else []
        if grows:
            following[0] = g.op("Concat", carried[0], starts[0], axis=0)
        goes_on = g.op("Less", turn, 1) if g.one_in(3) else g.op("Identity", going)
    inputs = [turn.info([]), going.info([]), *(x.info([None] * x.rank) for x in carried)]
    results = [y.info() for y in (goes_on, *following, *stacked)]
    body = helper.make_graph(nodes, g.new_name("body"), inputs, results)
    # After no turn at all, the shape of a stacked result is anyone's guess.
    turns = g.choose((2, 2), (3, 1), (1, 1), (1, 4) if stacked else (0, 2))
    count = g.op("Squeeze", movement.join(g, [movement.spell(g, turns)]), axes=[0])
    return g.op("Loop", count, True, *starts, body=body, outputs=len(results) - 1)
