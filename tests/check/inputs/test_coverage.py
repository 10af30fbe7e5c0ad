"""The check takes every branch that it can, and names what it did not compare."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.cli.app import status_of
from tests.support.models import build, normal, save

CONDITIONS = {
    "a high peak": "peak = ReduceMax <keepdims = 0> (x)  c = Greater(peak, thousand)",
    "a low sum": "total = ReduceSum <keepdims = 0> (x)  low = Neg(thousand)  c = Less(total, low)",
    "silence": "a = Abs(x)  peak = ReduceMax <keepdims = 0> (a)  c = Less(peak, tiny)",
    "many rows": "shape = Shape(x)  rows = Gather(shape, zero)  c = Greater(rows, many)",
    "one size": "shape = Shape(x)  rows = Gather(shape, zero)  c = Equal(rows, many)",
    "a large count": "c = Greater(n, many)",
    "two switches": "off = Not(second)  c = And(first, off)",
}
NEVER = "total = ReduceSum <keepdims = 0> (x)  wave = Sin(total)  c = Greater(wave, thousand)"


def branch(factor, result="y", condition="c"):
    return f"""[choice] {result} = If({condition}) <
        then_branch = rare () => (float[N,4] t) {{ t = Mul(x, {factor}) }},
        else_branch = usual () => (float[N,4] e) {{ e = Identity(x) }}
    >"""


def model(body, opset=17, gives="float[N,4] y"):
    constants = {"thousand": 1e3, "tiny": 1e-3, "one": 1.0, "two": 2.0, "zero": 0, "many": 300}
    text = f"(float[N,4] x, int64 n, bool first, bool second) => ({gives}) {{ {body} }}"
    return build(text, constants | {"yes": True, "no": False}, opset=opset)


@pytest.mark.parametrize("condition", CONDITIONS.values(), ids=CONDITIONS)
def test_a_rare_branch_is_taken(condition):
    right, wrong = (model(f"{condition}  {branch(factor)}") for factor in ("one", "two"))
    same = onnxkiln.verify(right, right)
    assert same.passed and same.unseen == ()
    assert onnxkiln.verify(right, wrong).check.status == "failed"


@pytest.mark.parametrize("opset", [11, 18])
def test_a_branch_inside_a_loop_is_taken(opset):
    def looping(factor):
        body = f"""y = Loop(n, yes, x) <
            body = turn (int64 i, bool go, float[N,4] sum) => (bool on, float[N,4] next) {{
                on = Identity(go)  c = Greater(n, many)  {branch(factor, "part")}
                next = Add(sum, part)
            }}>"""
        return model(body, opset)

    assert onnxkiln.verify(looping("one"), looping("one")).unseen == ()
    assert not onnxkiln.verify(looping("one"), looping("two"))


def test_a_branch_that_only_the_second_model_has_is_taken_or_named():
    plain = model("y = Identity(x)")
    assert not onnxkiln.verify(plain, model(f"{CONDITIONS['a high peak']}  {branch('two')}"))
    assert onnxkiln.verify(plain, model(f"{NEVER}  {branch('two')}")).unseen == (
        "choice/then_branch",
    )


def test_the_users_samples_are_not_varied():
    source = model(f"{CONDITIONS['a high peak']}  {branch('one')}")
    sample = {"x": normal(2, 4), "n": np.int64(0), "first": np.True_, "second": np.True_}
    result = onnxkiln.verify(source, source, samples=sample)
    assert result.passed and result.unseen == ("choice/then_branch",)


def test_a_loop_that_never_turns_is_named_but_a_dead_branch_is_not():
    loop = """[turns] y = Loop(n, c, x) <
        body = turn (int64 i, bool go, float[N,4] a) => (bool on, float[N,4] b) {
            on = Identity(go)  b = Neg(a)
        }>"""
    assert onnxkiln.verify(*[model(f"{NEVER}  {loop}")] * 2).unseen == ("turns/body",)
    assert onnxkiln.verify(*[model(branch("two", condition="no"))] * 2).unseen == ()


def test_an_output_of_nan_gets_other_inputs_or_is_named():
    def pair(body):
        return model(f"y = Neg(x)  {body}", gives="float[N,4] y, float[N,4] z")

    above = "above = Sub(x, thousand)  log = Log(above)  z = Mul(log, {})"
    assert not onnxkiln.verify(pair(above.format("one")), pair(above.format("two")))
    result = onnxkiln.verify(*[pair("none = Sub(x, x)  z = Div(none, none)")] * 2)
    assert result.passed and result.unseen == ("z",)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("float[N,4]", "far = Add(x, thousand)  huge = Exp(far)  z = Mul(huge, {})"),
        (
            "seq(float[N,4])",
            "low = Sub(x, thousand)  log = Log(low)  m = Mul(log, {})  z = SequenceConstruct(x, m)",
        ),
    ],
    ids=["an overflow", "one item of a sequence"],
)
def test_other_forms_of_an_output_without_numbers(kind, body):
    gives = f"float[N,4] y, {kind} z"
    pair = [model(f"y = Neg(x)  {body.format(factor)}", gives=gives) for factor in ("one", "two")]
    result = onnxkiln.verify(*pair)
    assert result.check.status == "failed" or result.unseen == ("z",)


def test_a_branch_that_gave_only_nan_is_named():
    source = model(branch("one", condition="first"))
    usual = {"x": normal(2, 4), "n": np.int64(0), "first": np.False_, "second": np.True_}
    rare = usual | {"x": np.full((2, 4), np.nan, np.float32), "first": np.True_}
    assert onnxkiln.verify(source, source, samples=[usual, rare]).unseen == ("choice/then_branch",)


@pytest.mark.slow
def test_the_report_keeps_what_was_unseen_and_the_commands_print_it(tmp_path, capsys):
    source = str(save(model(f"{NEVER}  {branch('two')}"), tmp_path))
    for command in (
        ["prepare", source, "--target", "ort"],
        ["optimize", source, str(tmp_path / "out.onnx")],
        ["verify", source, source],
    ):
        assert status_of(command) == 0
        assert "unseen: choice/then_branch" in capsys.readouterr().out
    with onnxkiln.load(source, target="ort", prepare=False) as session:
        assert session.report.check.unseen == ("choice/then_branch",)


@pytest.mark.parametrize(
    ("kind", "other"),
    [
        ("int64[2]", "z = Shape(y)"),
        ("float", "z = Neg(one)"),
        ("float[4,N]", "z = Transpose(x)"),
        ("int64[N,1]", "z = ArgMax <axis = 1> (y)"),
    ],
    ids=["a shape", "a constant", "a copy", "a label of NaN"],
)
def test_nothing_was_compared_if_only_an_idle_output_has_numbers(kind, other):
    source = model(f"o = Sub(x, x)  y = Div(o, o)  {other}", gives=f"float[N,4] y, {kind} z")
    assert onnxkiln.verify(source, source).check.status == "not checked"


@pytest.mark.parametrize(
    ("gives", "body"),
    [
        ("float[N,4]", "a = Sub(x, thousand)  e = Exp(a)  l = Log(e)  y = Mul(l, {})"),
        ("float[N,4]", "a = Sub(x, thousand)  e = Exp(a)  y = Mul(e, {})"),
        (
            "float[2,M]",
            "c = Greater(x, thousand)  i = NonZero(c)  f = Cast <to = 1> (i)  y = Add(f, {})",
        ),
    ],
    ids=["infinite", "zero", "empty"],
)
def test_inputs_are_found_that_give_something_to_compare(gives, body):
    right, wrong = (model(body.format(factor), gives=f"{gives} y") for factor in ("one", "two"))
    assert onnxkiln.verify(right, right).passed
    assert onnxkiln.verify(right, wrong).check.status == "failed"
