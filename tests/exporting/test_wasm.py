"""WebAssembly as an instruction set, run in wasmtime.

Set ONNXKILN_TEST_ALL_WASM=1 for every conformance case and more random graphs.
"""

import collections
import os
import warnings

import numpy as np
import pytest
from onnx.backend.test.case.node import collect_testcases

from onnxkiln import InputError, UnsupportedError
from tests.backend.test_conformance import REFUSED, as_array, assert_same
from tests.compiler.test_arm import TEMPLATES, integers, noise
from tests.compiler.test_attention import grouped, grouped_operands
from tests.compiler.test_blocks import FORMATS, block_product, exact_rows
from tests.compiler.test_precision import MIXED
from tests.differential.cases import seeded_case
from tests.differential.oracle import flattened
from tests.differential.trial import ROUTES, try_case
from tests.support.exports import MATHS, TINY, maths_inputs, tiny_inputs
from tests.support.models import assert_close, build, ort_answer
from tests.support.native import Native
from tests.support.wasm import LEVELS, NeedsPython, in_wasm

pytestmark = pytest.mark.system

ALL = os.environ.get("ONNXKILN_TEST_ALL_WASM") == "1"


def test_the_conformance_cases_pass():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = [case for case in collect_testcases(None) if case.name not in REFUSED]
    cases, faults, passed = cases[:: 1 if ALL else 31], {}, 0
    for number, case in enumerate(cases):
        graph = case.model.graph
        try:
            with in_wasm(case.model, LEVELS[number % 2]) as model:
                for inputs, outputs in case.data_sets:
                    names = (value.name for value in graph.input)
                    got = model.run_as_source(dict(zip(names, map(as_array, inputs), strict=False)))
                    for value, want in zip(graph.output, outputs, strict=True):
                        assert_same(got[value.name], as_array(want), case)
            passed += 1
        except NeedsPython:
            continue
        except Exception as error:
            faults[case.name] = repr(error)[:300]
    assert faults == {}
    assert passed > 0.9 * len(cases)


@pytest.mark.parametrize("level", LEVELS)
def test_random_graphs_give_onnx_runtimes_answers(level, monkeypatch):
    def route(case):
        try:
            model = in_wasm(case.model, level)
        except NeedsPython:
            raise UnsupportedError("no export takes it") from None
        with model:
            yield [flattened(model.run_as_source(feed).items()) for feed in case.feeds]

    monkeypatch.setitem(ROUTES, "native", route)
    seeds = range(LEVELS.index(level), 400 if ALL else 30, 2)
    verdicts = {seed: try_case(seeded_case(seed), ["native"]) for seed in seeds}
    assert {seed: each for seed, each in verdicts.items() if each.outcome == "failed"} == {}
    tally = collections.Counter(each.outcome for each in verdicts.values())
    assert tally["agreed"] > 0.8 * len(seeds), tally


@pytest.mark.parametrize("name", TEMPLATES)
def test_every_template_agrees_with_ort(name):
    case = TEMPLATES[name]
    with in_wasm(case.model, LEVELS[[*TEMPLATES].index(name) % 2]) as model:
        for feed in case.feeds:
            assert_close(model.run_as_source(feed), ort_answer(case.model, feed), case.tolerance)


def test_decoding_more_queries_than_a_tile_is_wide_stays_within_its_tensors():
    """The batch is so large that a second pass over the heads would leave the module's memory."""
    source, feed = grouped(6, 2, 22), grouped_operands(6, 2, 22, 16, 20)
    feed |= {name: np.tile(feed[name], (200, 1, 1, 1)) for name in "qkv"}
    with in_wasm(source, "simd128") as model:
        assert_close(model.run_as_source(feed), ort_answer(source, feed))


def test_integer_products_are_exact_in_every_tile():
    """The rows take each height, and the depth leaves steps after the unrolled ones."""
    x, w = integers("uint8", 9, 77), integers("int8", 77, 21)
    graph = build("(uint8[N,77] x) => (int32[N,21] y) { y = MatMulInteger(x, w) }", {"w": w})
    with in_wasm(graph, "simd128") as model:
        for rows in range(1, 10):
            y = model.run_as_source({"x": x[:rows]})["y"]
            np.testing.assert_array_equal(y, x[:rows].astype(np.int32) @ w)


def test_integer_sums_of_blocks_are_exact():
    x = exact_rows(7)
    for number, form in enumerate(FORMATS):
        graph, weights = block_product(*form)
        with in_wasm(graph, LEVELS[number % 2]) as model:
            wanted = {"y": (x @ weights).astype(np.float32)}
            assert_close(model.run_as_source({"x": x}), wanted, 2e-6)


@pytest.mark.parametrize(("precision", "tolerance"), [("int16", 2e-3), ("int8", 0.05)])
def test_a_lower_precision_is_used_and_stays_close(precision, tolerance):
    (feed,) = noise((2, 33, 9, 8))
    with in_wasm(MIXED, "relaxed-simd", precision) as model:
        answer = model.run_as_source(feed)
    assert_close(answer, ort_answer(MIXED, feed), tolerance)
    with pytest.raises(AssertionError):
        assert_close(answer, ort_answer(MIXED, feed), 1e-5)


def test_the_maths_library_agrees_with_cs():
    native = Native(MATHS)
    edges = np.array([0, -0.0, 1, -1, 1e-310, 5.9, 1e30, -1e300, np.inf, -np.inf, np.nan])
    with in_wasm(MATHS, "simd128") as model, np.errstate(over="ignore"):
        for inputs in (maths_inputs(), {"x": edges.astype(np.float32), "d": edges}):
            got = model.run_as_source(inputs)
            for name, want in native.run(inputs).items():
                if name not in ("x_19", "d_19"):  # A remainder magnifies its operand's rounding.
                    tolerance = 1e-5 if want.dtype == np.float32 else 1e-13
                    np.testing.assert_allclose(got[name], want, tolerance, 1e-37, err_msg=name)


def test_tanh_is_exact_to_the_last_bit_near_1_without_a_fused_multiply_add():
    x = np.concatenate([np.linspace(-11, -2, 5000), [np.inf, np.nan]], dtype=np.float32)
    with in_wasm(build("(float[N] x) => (float[N] y) { y = Tanh(x) }"), "simd128") as model:
        y = model.run_as_source({"x": x})["y"]
    np.testing.assert_allclose(y, np.tanh(x.astype(np.float64)), rtol=0, atol=2**-24)


def test_remainders_are_exact():
    a = np.array([1e300, -7.5, 3.0, 0.1, 5e-324, np.inf, 1.0, 2.0])
    b = np.array([3e-300, 2.0, 3.0, 1e-3, 1.0, 1.0, 0.0, np.inf])
    graph = build("(double[N] a, double[N] b) => (double[N] y) { y = Mod<fmod = 1>(a, b) }")
    with in_wasm(graph, "simd128") as model, np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(model.run_as_source({"a": a, "b": b})["y"], np.fmod(a, b))


def test_float16_is_converted_as_numpy_does():
    graph = build(
        "(float16[N] h, float[M] x) => (float[N] wide, float16[M] narrow)"
        "{ wide = Cast<to = 1>(h) narrow = Cast<to = 10>(x) }"
    )
    h = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with in_wasm(graph, "simd128") as model, np.errstate(all="ignore"):
        exact = h.astype(np.float32)
        ties = (exact[:-1] + exact[1:]) / 2
        x = np.concatenate([exact, ties, np.nextafter(ties, 0), exact * 1.0003, exact * 1e9])
        got = model.run_as_source({"h": h, "x": x})
        np.testing.assert_array_equal(got["wide"], exact)
        np.testing.assert_array_equal(got["narrow"], x.astype(np.float16))


def test_weights_that_float16_holds_are_multiplied_exactly():
    """Every finite number among many plain ones, and then a matrix with an infinity."""
    every = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    finite = np.ones((8, 2**15), np.float32)
    finite.flat[: 2**16] = np.where(np.isfinite(every), every, 0)
    infinite = finite.copy()
    infinite[0, 0] = np.inf
    graph = build(
        "(float[N,8] x) => (float[N,32768] y, float[N,32768] z)"
        "{ y = MatMul(x, finite) z = MatMul(x, infinite) }",
        {"finite": finite, "infinite": infinite},
    )
    with in_wasm(graph, "relaxed-simd") as model:
        got = model.run_as_source({"x": np.eye(8, dtype=np.float32)})
    np.testing.assert_array_equal(got["y"], finite)
    assert got["z"][0, 0] == np.inf


def test_a_failed_run_names_its_cause_and_spoils_nothing():
    with in_wasm(TINY, "relaxed-simd") as model:
        with pytest.raises(InputError, match='input "ids" is 77, outside'):
            model.run_as_source(tiny_inputs() | {"ids": np.array([1, 77, 2])})
        with pytest.raises(InputError, match="4 GiB"):
            model.run_as_source(tiny_inputs(length=2**31 - 1))
        assert model.run_as_source(tiny_inputs())["total"] == 2
