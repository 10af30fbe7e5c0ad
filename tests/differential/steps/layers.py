"""The patterns that get fused: whole, or with one detail changed so that fusing would be wrong."""

import math

import numpy as np

from tests.differential.sketch import BOOL, FLOAT, ONE, fixed, require
from tests.differential.steps import arithmetic, movement
from tests.differential.steps.arithmetic import either_way
from tests.differential.steps.registry import step

_EPILOGUES = [
    *[arithmetic.binary, arithmetic.unary, movement.reshape, movement.transpose] * 3,
    *[arithmetic.with_number, arithmetic.clip, arithmetic.where, arithmetic.cast],
    *[movement.concat, movement.split, movement.take_slice, movement.add_or_drop_axes],
]


def near(g, usual, *others):
    return g.choose(*others) if g.one_in(10) else usual


def epilogue(g, x):
    for _ in range(g.choose(0, 1, 2, 3, 4)):
        if g.attempt(lambda g, x=x: g.choose(*_EPILOGUES)(g, x)):
            x = g.values[-1]
    return x


def _other(g, x):
    """`x`, or now and then another value of its shape."""
    return g.input(x.shape) if g.one_in(14) else x


def _number(g, usual, *others):
    return np.full(near(g, [], [1], [1, 1, 1, 1]), near(g, usual, *others), FLOAT)


def _square(g, x):
    return g.op("Mul", x, _other(g, x)) if g.one_in(3) else g.op("Pow", x, _number(g, 2, 4, 1))


def _scale_and_shift(g, x, shape):
    for operator in (near(g, "Mul", "Add"), near(g, "Add", "Sub", "Mul"))[: g.choose(2, 2, 1, 0)]:
        x = either_way(g, operator, x, g.weight(near(g, shape, g.shrunken(x.shape), [])))
    return x


@step(5)
def spelled_norm(g):
    """LayerNorm, or without the centring RMSNorm."""
    x = g.floats()
    require(not x.is_empty)
    count = min(x.rank, g.choose(1, 1, 1, 2))
    usual = [axis - x.rank * g.choose(0, 1) for axis in range(x.rank - count, x.rank)]
    usual = near(g, usual, [0], [g.axis(x)])

    def mean(of):
        operator = near(g, "ReduceMean", "ReduceMean", "ReduceSum")
        return g.op(operator, of, axes=near(g, usual, usual, [0]), keepdims=near(g, 1, 1, 0))

    centred = x if g.one_in(3) else g.op(near(g, "Sub", "Add"), x, mean(_other(g, x)))
    variance = mean(_square(g, _other(g, centred)))
    epsilon = _number(g, g.choose(1e-5, 0.1, 1e-12), 1, 0)
    if g.one_in(10):
        deviation = g.op("Add", g.op("Sqrt", variance), epsilon)
    else:
        deviation = g.op("Sqrt", either_way(g, "Add", variance, epsilon))
    if g.one_in(2):
        inverse = (
            g.op("Reciprocal", deviation)
            if g.one_in(2)
            else g.op("Div", _number(g, 1, 2), deviation)
        )
        normal = either_way(g, "Mul", centred, inverse)
    else:
        normal = g.op("Div", near(g, centred, x), deviation)
    return _scale_and_shift(g, normal, x.shape[-count:])


@step(3)
def norm(g):
    x = g.floats()
    require(not x.is_empty)
    kind = g.choose("Layer", "Layer", "RMS", "Instance", "Group", "Lp")
    if kind == "Lp":
        return g.op("LpNormalization", x, axis=g.axis(x), p=g.choose(2, 1))
    if kind in ("Instance", "Group"):
        require(x.rank > 2)
        channels = fixed(x.shape[1])
        groups = math.gcd(channels, g.choose(2, 3, 4)) if kind == "Group" else None
        return g.op(
            kind + "Normalization", x, g.weight([channels]), g.weight([channels]), num_groups=groups
        )
    axis = g.choose(-1, -1, g.axis(x))
    weights = [g.weight(x.shape[axis:]) for _ in range(g.choose(1, 2) if kind == "Layer" else 1)]
    y = g.op(kind + "Normalization", x, *weights, axis=axis, epsilon=g.choose(None, 0.1))
    return _scale_and_shift(g, y, x.shape[axis:]) if g.one_in(3) else y


@step(4)
def spelled_activation(g):
    """Gelu by erf or by tanh, or HardSwish."""
    x = g.floats()
    form = g.choose("erf", "erf", "tanh", "hard")
    if form == "hard":
        if g.one_in(2):
            gate = g.op("HardSigmoid", x, alpha=near(g, 1 / 6, 0.2), beta=near(g, 0.5, 0.4))
            return either_way(g, "Mul", _other(g, x), gate)
        raised = g.op("Add", x, _number(g, 3, 2))
        gate = g.op("Clip", raised, min=np.float32(0), max=np.float32(near(g, 6, 5)))
        return g.op("Div", either_way(g, "Mul", _other(g, x), gate), _number(g, 6, 5))
    if form == "tanh":
        cube = g.op("Pow", x, _number(g, 3, 2)) if g.one_in(2) else g.op("Mul", x, _square(g, x))
        inner = either_way(g, "Add", x, either_way(g, "Mul", cube, _number(g, 0.044715, 0.05)))
        curve = g.op("Tanh", either_way(g, "Mul", inner, _number(g, math.sqrt(2 / math.pi), 0.8)))
    elif g.one_in(2):
        curve = g.op("Erf", either_way(g, "Mul", x, _number(g, math.sqrt(0.5), 0.71, 2**0.5)))
    else:
        curve = g.op("Erf", g.op("Div", x, _number(g, math.sqrt(2), 1.42, 0.5**0.5)))
    gate = either_way(g, near(g, "Add", "Sub"), curve, _number(g, 1, 1.01))
    factors = [gate, _other(g, x), _number(g, 0.5, 0.51)]
    first, second, third = (factors[place] for place in g.order(3))
    return either_way(g, "Mul", g.op("Mul", first, second), third)


@step(10)
def product(g):
    x = g.floats(range(1, 5))
    depth, columns = x.shape[-1], g.choose(g.size(), g.number(), g.number(), 130)
    require(min(depth))  # ONNX Runtime can leave an empty sum unwritten.
    if x.rank == 2 and g.one_in(3):
        flip = g.choose(0, 1)
        weight = g.shaped([columns, depth] if flip else [depth, columns])
        shape = g.shrunken([x.shape[0], columns if isinstance(columns, tuple) else (columns,) * 2])
        bias = None if g.opset >= 11 and g.one_in(4) else g.shaped(shape)
        scales = {"alpha": g.choose(None, 0.5), "beta": g.choose(None, 2.0)}
        return epilogue(g, g.op("Gemm", x, weight, bias, transB=flip, **scales))
    batch = g.shrunken(x.shape[:-2]) if g.one_in(3) else []
    if g.one_in(6) and x.rank > 1:
        require(min(x.shape[-2]))
        y = g.op("MatMul", g.shaped([*batch, columns, x.shape[-2]]), x)
    elif g.one_in(5):
        y = g.op("MatMul", x, _swap_last(g, g.shaped([*batch, columns, depth])))
    else:
        y = g.op("MatMul", x, g.shaped(near(g, [*batch, depth, columns], [depth])))
    if y.rank and g.one_in(2):
        y = either_way(g, "Add", y, g.weight(near(g, y.shape[-1:], g.shrunken(y.shape))))
    return epilogue(g, y)


@step(1)
def pick_columns_by_product(g):
    """The half turn of a rotary embedding, as a matrix of zeros with one +1 or -1 a column."""
    x = g.floats()
    size = fixed(x.shape[-1])
    require(0 < size < 70)
    rows = g.choose(np.roll(np.arange(size), size // 2), g.between(0, size, [g.number()]))
    matrix = np.eye(size, dtype=FLOAT)[:, rows] * (g.between(0, 2, rows.shape, FLOAT) * 2 - 1)
    matrix[0, 0] += near(g, 0, 1, 0.5)
    return epilogue(g, g.op("MatMul", x, matrix))


@step(1)
def einsum(g):
    x = g.floats(range(3, 4))
    require(not x.is_empty)
    sizes = dict(zip("abcd", [*x.shape, g.size()], strict=True))
    right, result = g.choose(
        ("acd", "abd"), ("cd", "dba"), ("abc", "a"), ("db", "adc"), ("d", "cd")
    )
    return g.op("Einsum", x, g.shaped([sizes[n] for n in right]), equation=f"abc,{right}->{result}")


def _swap_last(g, x):
    return g.op("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _heads(g, batch, length, heads, features):
    if g.one_in(2):
        return g.input([batch, heads, length, features])
    x = g.shaped([batch, length, g.choose(4, 9)])
    x = g.op("MatMul", x, g.constant(g.numbers([fixed(x.shape[-1]), heads * features]) / 4))
    return g.op("Transpose", movement.regroup(g, x, [[0], [1], heads, features]), perm=[0, 2, 1, 3])


def _mask(g, scores):
    shape, hidden = g.shrunken(scores.shape), g.choose(-1e4, -np.inf, -1e9)
    form = g.choose("add", "where", "causal", "bias")
    if form == "bias":
        return either_way(g, "Add", scores, g.shaped(shape))
    if form == "causal":
        rows, columns = (movement.count_along(g, scores, axis) for axis in (-2, -1))
        seen = g.op("Less", columns, g.op("Add", g.op("Unsqueeze", rows, axes=[1]), 1))
    else:
        seen = g.shaped(shape, BOOL)
    if form == "add":
        return g.op("Add", scores, g.op("Where", seen, 0.0, -np.inf))
    return g.op("Where", seen, scores, hidden)


@step(6)
def attention(g):
    batch = g.choose(ONE, (2, 2), (1, 3), (2, 1), (2, 0))
    heads, features, queries = g.choose(2, 1, 3), g.choose(4, 1, 7, 8, 16, 17, 33), g.size()
    keys = g.choose(queries, g.size())
    require(min(keys))
    q = _heads(g, batch, queries, heads, features)
    k = _heads(g, near(g, batch, ONE), keys, near(g, heads, 1), features)
    v = _heads(g, near(g, batch, ONE), keys, near(g, heads, 1), g.choose(features, g.number()))
    if g.one_in(3):
        q, k = (g.op("Mul", x, _number(g, 0.5, -0.5, 0)) for x in (q, k))
    scores = g.op("MatMul", q, _swap_last(g, k))
    if g.one_in(2):
        scores = g.op(g.choose("Div", "Mul"), scores, _number(g, 2, -2, 0.3))
    for change in (_mask, g.choose(_swap_last, arithmetic.unary, arithmetic.binary, _mask)):
        if g.one_in(2 if change is _mask else 5):
            scores = change(g, scores)
    weights = g.op(near(g, "Softmax", "LogSoftmax"), scores, axis=near(g, scores.rank - 1, 2, 1))
    if g.one_in(5):
        weights = g.op("Where", g.op("IsNaN", weights), _number(g, 0, 1), weights)
    if g.one_in(8):
        weights = g.choose(_swap_last, arithmetic.with_number, movement.take_slice)(g, weights)
    y = g.op("MatMul", weights, v)
    if y.rank == 4 and g.one_in(2):
        y = movement.regroup(g, g.op("Transpose", y, perm=[0, 2, 1, 3]), [[0], [1], [2, 3]])
    return y


@step(1)
def recurrent(g):
    x = g.floats(range(3, 4))
    require(not x.is_empty and x.holds(np.isfinite))
    operator, gates = g.choose(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, sides = g.choose(("forward", 1), ("reverse", 1), ("bidirectional", 2))
    hidden = g.choose(2, 1, 7, 8, 17)
    weights = [g.numbers([sides, gates * hidden, n]) / 8 for n in (fixed(x.shape[2]), hidden)]
    bias = g.choose(None, g.numbers([sides, 2 * gates * hidden]))
    return g.op(operator, x, *weights, bias, hidden_size=hidden, direction=direction, outputs=2)
