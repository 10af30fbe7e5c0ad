"""Recommendation models: many small inputs, joined into two matrices that each meet a weight."""

from collections.abc import Sequence

import onnx

from onnxkiln.base.specs import Array
from tests.support.models import build, normal

# The widths of the inputs that each of the two Concats joins.
SMALL = ([1] * 60, [5] * 2 + [50])
LARGE = ([1] * 600, [5] * 100 + [50] * 2)

Widths = Sequence[Sequence[int]]


def _names(widths: Widths) -> list[dict[str, int]]:
    return [{f"f{n}_{i}": width for i, width in enumerate(part)} for n, part in enumerate(widths)]


def recommender(widths: Widths = SMALL, rows: int | str = 512) -> onnx.ModelProto:
    """`rows` may be a name, or "?" for a free size that has none."""
    first, second = _names(widths)
    inputs = ", ".join(f"float[{rows},{width}] {name}" for name, width in (first | second).items())
    text = f"""({inputs}) => (float[{rows},512] scores) {{
        left = Concat <axis = 1> ({", ".join(first)})
        right = Concat <axis = 1> ({", ".join(second)})
        a = MatMul(left, w0)
        b = MatMul(right, w1)
        scores = Add(a, b)
    }}"""
    return build(text, {f"w{n}": normal(sum(part), 512, seed=n) for n, part in enumerate(widths)})


def recommender_inputs(widths: Widths = SMALL, rows: int = 512, seed: int = 0) -> dict[str, Array]:
    first, second = _names(widths)
    return {
        name: normal(rows, width, seed=1000 * seed + place)
        for place, (name, width) in enumerate((first | second).items())
    }
