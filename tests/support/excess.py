"""Small files that are broken, or that ask for more memory or time than a machine has."""

import numpy as np

from tests.support.models import build, normal

HUGE = 2**20


def model(body, inputs="float[N,4] x", opset=18, **constants):
    result = build(f"({inputs}) => (float y) {{ {body} }}", constants, opset=opset)
    result.graph.output[0].ClearField("type")
    return result


def chain(step, count, first="Identity(x)", last="Identity({})", **constants):
    """`step` is applied to its own result `count` times."""
    steps = (f"v{n + 1} = {step.format(f'v{n}', n=n)}" for n in range(count))
    return model(f"v0 = {first} {' '.join(steps)} y = {last.format(f'v{count}')}", **constants)


def filled(name, shape="shape"):
    return f"{name} = ConstantOfShape <value = float[1] {{1}}> ({shape})"


def image(node, **constants):
    return model(f"y = {node}", "float[1,4,8,8] x", **constants)


def short_weight():
    result = model("y = MatMul(x, w)", w=normal(4, 300))
    result.graph.initializer[0].dims[1] = 300_000
    return result


def nested_branches(depth):
    body = f"y{depth} = Neg(x)"
    for level in range(depth, 0, -1):
        other = f"other () => (float z{level}) {{ z{level} = Abs(x) }}"
        branches = f"then_branch = inner () => (float y{level}) {{ {body} }}, else_branch = {other}"
        body = f"y{level - 1} = If <{branches}> (c)"
    return model(f"{body} y = Neg(y0)", "bool c, float[4] x")


ONE = np.ones((1, 1), np.float32)

BROKEN = {
    "cycle": lambda: model("a = Add(x, y) y = Neg(a)"),
    "undefined input": lambda: model("y = Add(x, nothing)"),
    "short weight": short_weight,
    "deep nesting": lambda: nested_branches(31),
    "unknown type": lambda: model(f"y = Cast <to = {2**62}> (x)"),
    "malformed equation": lambda: model('y = Einsum <equation = "-"> (x)', "float x"),
    "empty trip count": lambda: model(
        """y = Loop <body = step (int64 i, bool go, float[N,4] a) => (bool on, float[N,4] b) {
            on = Identity(go) b = Neg(a)
        }> (count, , x)""",
        count=np.zeros(0, np.int64),
    ),
    "size beyond 64 bits": lambda: image("Tile(x, repeats)", repeats=[2**62] * 4),
    "size beyond memory": lambda: model(f"{filled('w')} y = Add(x, w)", shape=[HUGE, HUGE, 1, 4]),
}

EXCESSES = {
    "constant output": lambda: model(filled("y"), shape=[HUGE, HUGE]),
    "constant beyond 64 bits": lambda: model(filled("y"), shape=[2**62, 2**62]),
    "packed product": lambda: model(f"{filled('w')} y = MatMul(x, w)", shape=[4, 2**31 - 1]),
    "packed left operand": lambda: model(
        f"{filled('w')} y = MatMul(w, x)", "float[4,N] x", shape=[2**31 - 1, 4]
    ),
    "packed filter": lambda: model(
        f"{filled('w')} y = Conv(x, w)", "float[1,4,H,W] x", shape=[HUGE, 4, 64, 64]
    ),
    "packed depthwise filter": lambda: model(
        f"{filled('w')} y = Conv <group = 4> (x, w)", "float[1,4,H,W] x", shape=[4, 1, HUGE, HUGE]
    ),
    "transposed filter": lambda: model(
        f"{filled('w')} y = ConvTranspose(x, w)", "float[1,4,H,W] x", shape=[4, 1, HUGE, HUGE]
    ),
    "recurrent weights": lambda: model(
        f"{filled('w')} {filled('r', 'square')} y = RNN <hidden_size = {HUGE}> (x, w, r)",
        "float[T,1,4] x",
        shape=[1, HUGE, 4],
        square=[1, HUGE, HUGE],
    ),
    "outer sum": lambda: model(
        "w = Add(a, b) y = MatMul(x, w)",
        "float[N,65536] x",
        a=normal(2**16, 1),
        b=normal(1, 2**16),
    ),
    "table": lambda: model(
        "t = Expand(one, shape) y = Gather(t, x)", "int64[N] x", one=ONE, shape=[HUGE, HUGE]
    ),
    "tiles": lambda: model("t = Tile(one, shape) y = Exp(t)", one=ONE, shape=[HUGE, HUGE]),
    "range": lambda: model("y = Range(a, b, c)", a=0.0, b=1e15, c=1.0),
    "range as a shape": lambda: model("s = Range(a, b, a) y = Reshape(x, s)", a=1, b=2**30),
    "shape of a billion axes": lambda: model("y = Expand(z, x)", "int64[1000000000] x", z=1.0),
    "a hundred axes": lambda: model("e = Expand(z, s) y = Exp(e)", z=1.0, s=[1] * 100),
    "growing rank": lambda: chain("Unsqueeze({}, zero)", 300, zero=[0]),
    "squaring rank": lambda: chain("Gather(table, {})", 10, "Cast <to = 7> (x)",
        table=np.zeros((1,) * 20, np.int64)),
    "doubling constant": lambda: chain("Concat <axis = 0> ({0}, {0})", 80, "Exp(one)", one=ONE),
    "doubling input": lambda: chain("Concat <axis = 0> ({0}, {0})", 80),
    "doubling shape": lambda: chain(
        "Concat <axis = 0> ({0}, {0})", 40, "Shape(x)", "ConstantOfShape({})"
    ),
    "padding": lambda: image("Pad(x, pads)", pads=[2**40] * 8),
    "resizing": lambda: image("Resize(x, , scales)", scales=[1.0, 1.0, 1e9, 1e9]),
    "resizing one axis": lambda: image(
        'Resize <mode = "cubic"> (x, , , sizes)', sizes=[1, 4, 8, 2**31 - 1]
    ),
    "window": lambda: image(
        f"MaxPool <kernel_shape = [{HUGE}, {HUGE}], pads = {[HUGE - 1] * 4}> (x)"
    ),
    "strides": lambda: image(
        f"ConvTranspose <strides = [{HUGE}, {HUGE}]> (x, w)", w=normal(4, 4, 3, 3)
    ),
    "transform": lambda: model("y = DFT(x, length)", "float[1,8,1] x", length=2**40),
    "one-hot": lambda: model("y = OneHot(at, depth, on)", at=[1, 2], depth=2**40, on=[0.0, 1.0]),
    "filter bank": lambda: model(
        "y = MelWeightMatrix(n, n, rate, low, high)", n=HUGE, rate=8000, low=0.0, high=4000.0
    ),
}  # fmt: skip

# These are valid and small when they run, but explode if a step is done once for each path.
LABYRINTHS = {
    "long chain": lambda: chain("Sin({})", 1500),
    "squaring size": lambda: chain("Mul({0}, {0})", 60, "Shape(x)", "ConstantOfShape({})"),
    "shared operand": lambda: chain("Add({0}, {0})", 100),
    "shared constant": lambda: chain("Max({0}, {0})", 100, "ConstantOfShape(s)", s=[100, 100]),
    "long chain of views": lambda: chain("Transpose({})", 2001),
    "nested slices": lambda: chain("Slice({}, one, end)", 300, one=[1], end=[-1]),
    "nested lookups": lambda: chain("Gather(t, {})", 600, "Cast <to = 7> (x)", t=[0, 1, -1, 1]),
    "nested padding": lambda: chain('Pad <mode = "reflect"> ({}, pads)', 60, pads=[0, 1, 0, 1]),
}
