import pytest

from tests.support.models import build
from tests.support.rewriting import cleaned

ENDINGS = {"Softmax": "y = Div(e, total)", "LogSoftmax": "l = Log(total) y = Sub(shifted, l)"}


def spelled_out(fused, first, second, opset):
    axes = "(e, axes)" if opset >= 13 else f"<axes=[{second}]>(e)"
    body = (
        f"top = ReduceMax<axes=[{first}]>(x) shifted = Sub(x, top) e = Exp(shifted) "
        f"total = ReduceSum{axes} {ENDINGS[fused]}"
    )
    text = f"(float[N,4,4] x) => (float[N,4,4] y) {{ {body} }}"
    return build(text, {"axes": [second]}, opset=opset)


@pytest.mark.parametrize("fused", ENDINGS)
@pytest.mark.parametrize(("first", "second", "opset"), [(1, -2, 13), (-1, 2, 11)])
def test_a_spelled_out_softmax_becomes_one_node(fused, first, second, opset):
    assert cleaned(spelled_out(fused, first, second, opset)).operators == [fused]


@pytest.mark.parametrize(
    ("first", "second", "opset", "reason"), [(1, 2, 13, "same axis"), (1, 1, 11, "opset 13")]
)
def test_a_lookalike_is_left_alone(first, second, opset, reason):
    result = cleaned(spelled_out("LogSoftmax", first, second, opset))
    assert "LogSoftmax" not in result.operators and reason in result.reasons
