"""int64 arithmetic is narrowed exactly, or not at all."""

import numpy as np
import onnx
import onnx.reference
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import onnxkiln
from tests.support.fitting import assert_same_answers, fitted, operators
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.webgpu_graphs import deformable_block

# Around zero, around the ends of float32's integers and of int32, and far beyond.
EDGES = [0, 0.5, 0.99, 1, 2.5, 6.9, 7, 8, 100.5, 2**24, 2**24 + 2, 2**31, 2**32 + 512, 1e12]
OFFSETS = np.array(EDGES + [-edge for edge in EDGES], np.float32)


def chain(body: str, **constants: object) -> onnx.ModelProto:
    """From the truncated input `i` to the integers `r`."""
    head = f"(float[{OFFSETS.size}] x) => (float[?] y)"
    return build(f"{head} {{ i = Cast<to=7>(x) {body} y = Cast<to=1>(r) }}", constants)


def assert_exact_and_on_gpu(source: onnx.ModelProto) -> None:
    result, _ = fitted(source)
    assert_same_answers(result, source, {"x": OFFSETS})
    audit = onnxkiln.audit(result)
    assert (audit.findings, audit.int64) == ((), ())


@pytest.mark.parametrize(
    "step",
    [
        "t = Add(i, three)",
        "t = Sub(i, three)",
        "t = Sub(three, i)",
        "t = Mul(i, minus)",
        "t = Div(i, three)",
        "t = Div(i, minus)",
        "t = Neg(i)",
        "t = Abs(i)",
        "t = Concat<axis=0>(i, i)",
        "c = Less(i, three) t = Where(c, i, minus)",
    ],
)
def test_a_clip_bounds_what_comes_before_it(step: str) -> None:
    model = chain(f"{step} r = Clip(t, low, high)", three=3, minus=-2, low=-4, high=7)
    assert_exact_and_on_gpu(model)


@pytest.mark.parametrize(
    "step",
    [
        "r = Div(t, three)",
        "r = Mod(t, three)",
        "r = Mod(t, minus)",
        "r = Mod<fmod=1>(t, three)",
        "r = Mul(t, t)",
        "u = Cast<to=9>(t) v = Less(t, three) w = Equal(u, v) r = Cast<to=7>(w)",
        "r = ReduceSum(t)",
        "r = ReduceMax(t)",
        "r = CumSum(t, zero)",
        "u = Neg(t) r = Max(t, u, three)",
        "u = Less(t, three) v = Greater(t, minus) w = And(u, v) r = Cast<to=7>(w)",
    ],
)
def test_arithmetic_after_a_clip_keeps_signs_and_truncation(step: str) -> None:
    model = chain(f"t = Clip(i, low, high) {step}", three=3, minus=-2, low=-9, high=7, zero=0)
    assert_exact_and_on_gpu(model)


def test_a_clip_spelled_as_max_and_min_bounds_too() -> None:
    model = chain("a = Add(i, one) b = Max(a, zero) r = Min(b, top)", one=1, zero=0, top=7)
    assert_exact_and_on_gpu(model)


def test_a_clip_spelled_in_float_bounds_too() -> None:
    body = "a = Add(i, one) f = Cast<to=1>(a) c = Clip(f, zero, top) r = Cast<to=7>(c)"
    assert_exact_and_on_gpu(chain(body, one=1, zero=0.0, top=7.5))


def test_integers_beyond_float32_are_computed_in_int32() -> None:
    body = "t = Clip(i, low, high) u = Mul(t, big) v = Add(u, one) r = Mod(v, seven)"
    assert_exact_and_on_gpu(chain(body, low=-100, high=100, big=2**24 + 1, one=1, seven=7))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("r = Add(i, one)", "no known bound"),
        ("a = Add(i, one) b = Sub(a, i) r = Clip(b, low, high)", "no known bound"),
        ("a = Add(i, one) b = Clip(a, low, high) r = Concat<axis=0>(a, b)", "no known bound"),
        ("a = Mod(i, seven) r = Clip(a, low, high)", "no known bound"),
        ("a = Clip(i, low, high) b = Mul(a, huge) r = Add(b, one)", "ranges from"),
    ],
)
def test_what_cannot_be_proved_is_declined_with_the_reason(body: str, words: str) -> None:
    source = chain(body, one=1, seven=7, low=-4, high=7, huge=2**30)
    result, rewrites = fitted(source)
    assert_same_answers(result, source, {"x": OFFSETS})
    assert any(words in (rewrite.reason or "") for rewrite in rewrites)


def test_a_value_that_is_also_an_output_is_not_clamped() -> None:
    text = """(float[N] x) => (int64[N] raw, int64[N] safe) {
        raw = Cast<to=7>(x)
        safe = Clip(raw, low, high)
    }"""
    source = build(text, {"low": 0, "high": 7})
    assert_same_answers(fitted(source)[0], source, {"x": OFFSETS})


def test_a_value_that_a_branch_reads_is_not_clamped() -> None:
    text = """(float[N] x, bool flag) => (int64[N] y) {
        i = Cast<to=7>(x)
        safe = Clip(i, low, high)
        y = If(flag) <then_branch = a () => (int64[N] p) { p = Add(i, safe) },
                      else_branch = b () => (int64[N] q) { q = Add(safe, high) }>
    }"""
    source = build(text, {"low": 0, "high": 7})
    samples = [{"x": OFFSETS, "flag": np.array(flag)} for flag in (True, False)]
    assert_same_answers(fitted(source)[0], source, *samples)


def test_shape_arithmetic_stays_int64() -> None:
    text = """(float[N,M] x) => (float[?,?] y) {
        s = Shape(x)
        t = Add(s, one)
        u = Min(t, two)
        z = ConstantOfShape(u)
        y = Relu(z)
    }"""
    result, rewrites = fitted(build(text, {"one": 1, "two": 2}))
    assert "Cast" not in operators(result)
    assert "narrow_integers" not in {rewrite.name for rewrite in rewrites}


def test_inputs_are_narrowed_only_when_asked() -> None:
    text = """(int64[2,5] ids, int64[2,5] mask) => (float[2,4,3] y) {
        tail = Slice(ids, one, five, one)
        rows = Gather(table, tail)
        kept = Slice(mask, one, five, one)
        column = Unsqueeze(kept, two)
        weight = Cast<to=1>(column)
        y = Mul(rows, weight)
    }"""
    source = build(text, {"table": normal(9, 3), "one": [1], "two": [2], "five": [5]})
    assert fitted(source)[0].graph.input == source.graph.input

    result, _ = fitted(source, narrow_inputs=True)
    inputs = {"ids": np.arange(-5, 5).reshape(2, 5), "mask": np.arange(10).reshape(2, 5) % 2}
    narrow = {name: array.astype(np.int32) for name, array in inputs.items()}
    assert_close(ort_answer(result, narrow), ort_answer(source, inputs), 0)
    assert onnxkiln.audit(result).findings == ()


@pytest.mark.parametrize(("batch", "reach"), [(1, 2.0), (3, 1e10), ("N", 30.0)])
def test_the_deformable_block_loses_all_its_int64(batch: int | str, reach: float) -> None:
    source = deformable_block(batch, size=5, reach=reach)
    result, _ = fitted(source)
    rows = [1, 4] if batch == "N" else [batch]
    assert_same_answers(
        result, source, *({"x": normal(n, 3, 5, 120)} for n in rows), tolerance=1e-6
    )
    audit = onnxkiln.audit(result)
    assert (audit.findings, audit.int64) == ((), ())


STEPS = [
    *(f"{{out}} = {name}({{a}}, {{b}})" for name in ("Add", "Sub", "Max", "Min")),
    *(f"{{out}} = {name}({{a}}, {{k}})" for name in ("Add", "Mul", "Div", "Mod", "Mod<fmod=1>")),
    *(f"{{out}} = {name}({{a}})" for name in ("Neg", "Abs")),
    "{out} = Sub({k}, {a})",
    "{out} = Clip({a}, low, high)",
    "{out} = Clip({a}, low)",
    "{out}c = Less({a}, {k}) {out} = Where({out}c, {a}, {b})",
    "{out}c = Equal({a}, {b}) {out} = Cast<to=7>({out}c)",
]


@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_random_integer_programs_keep_their_answers(data: st.DataObject) -> None:
    names, lines = ["i"], []
    constants = {"low": data.draw(st.integers(-9, 2)), "high": data.draw(st.integers(2, 99))}
    for number in range(data.draw(st.integers(1, 5))):
        constants[f"k{number}"] = data.draw(st.sampled_from([-7, -1, 1, 2, 3, 13]))
        a, b = names[-1], data.draw(st.sampled_from(names))
        names.append(f"v{number}")
        lines.append(
            data.draw(st.sampled_from(STEPS)).format(out=names[-1], a=a, b=b, k=f"k{number}")
        )
    source = chain(" ".join(lines) + f" r = Clip({names[-1]}, low, high)", **constants)
    expected = onnx.reference.ReferenceEvaluator(source).run(None, {"x": OFFSETS})
    np.testing.assert_array_equal(ort_answer(fitted(source)[0], {"x": OFFSETS})["y"], expected[0])
