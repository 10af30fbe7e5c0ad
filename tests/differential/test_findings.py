"""Faults that random graphs found, each cut down to what matters."""

import numpy as np
import pytest

from onnxkiln import InputError
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.signature import input_specs
from tests.support.models import build, normal
from tests.support.native import RUNNABLE_CPUS, Native, agrees, request

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("wide", "narrow"), [("float", "int8"), ("int64", "int32")])
def test_a_last_vector_of_one_narrowed_element_writes_no_more(cpu, wide, narrow):
    to = {"int8": 3, "int32": 6}[narrow]
    model = build(f"({wide}[17] x) => ({narrow}[17] y) {{ y = Cast <to = {to}> (x) }}")
    inputs = {"x": (normal(17) * 9).astype({"float": np.float32, "int64": np.int64}[wide])}
    agrees(model, inputs, inputs, cpu=cpu)


def test_an_input_that_is_also_an_output_keeps_its_declared_shape():
    model = build("(float[N,3] x) => (float[?,?] y, float[1,?] x) { y = Neg (x) }")
    assert [spec.shape for spec in input_specs(read_model(model))] == [("N", 3)]


def test_an_empty_output_may_take_its_shape_from_data():
    model = build(
        "(float[N,0] x, int64[3] shape) => (float[?,?,?] y) { n = Neg (x) y = Expand (n, shape) }"
    )
    agrees(model, {"x": normal(5, 0), "shape": np.array([2, 1, 1])})


@pytest.mark.parametrize("step", [2**63 - 1, -(2**63)])
def test_a_slice_step_may_be_longer_than_any_axis(step):
    constants = {"start": [1], "end": [99 if step > 0 else -99], "axis": [0], "known": [step]}
    model = build(
        """(float[N,5] x, int64[1] given) => (float[?,5] y, float[?,5] z) {
            y = Slice (x, start, end, axis, known)
            z = Slice (x, start, end, axis, given)
        }""",
        constants,
    )
    agrees(model, {"x": normal(4, 5), "given": np.array([step])})


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_a_power_of_one_half_is_never_negative(exponent):
    model = build("(float[N] x) => (float[N] y) { y = Pow (x, exponent) }", {"exponent": exponent})
    agrees(model, {"x": np.array([-np.inf, np.inf, -1, 0, -0.0, 4], np.float32)})


def test_an_output_beyond_the_memory_limit_is_refused_before_it_is_allocated():
    model = build("(float[N] x, int64[1] times) => (float[?] y) { y = Tile (x, times) }")
    inputs = {"x": normal(2), "times": np.array([2**50])}
    with pytest.raises(InputError, match="the limit is 1,000"):
        Native(model).program.run(request(inputs, memory_limit=1000), 1)


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("rows", ["", "1,", "N,"])
def test_a_product_may_give_the_indices_of_a_gather(cpu, rows):
    model = build(
        f"""(float[{rows}8] x, float[8,19] w) => (float[{rows}19] y) {{
            product = MatMul (x, w)
            whole = Cast <to = 7> (product)
            indices = Mod (whole, count)
            y = Gather (table, indices)
        }}""",
        {"table": normal(31), "count": np.array(31)},
    )
    x = normal(*{"": (), "1,": (1,), "N,": (5,)}[rows], 8)
    agrees(model, {"x": (x * 3).round(), "w": (normal(8, 19, seed=1) * 3).round()}, cpu=cpu)


def test_attention_scores_may_be_looked_up_in_a_table():
    model = build(
        """(float[2,7,16] q, float[2,16,21] k, float[2,21,16] v) => (float[2,7,16] y) {
            product = MatMul (q, k)
            whole = Cast <to = 7> (product)
            indices = Mod (whole, count)
            scores = Gather (table, indices)
            weights = Softmax (scores)
            y = MatMul (weights, v)
        }""",
        {"table": normal(31), "count": np.array(31)},
    )
    shapes = {"q": (2, 7, 16), "k": (2, 16, 21), "v": (2, 21, 16)}
    agrees(model, {name: (normal(*shape) * 3).round() for name, shape in shapes.items()})


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("size", [1, 1e12])
@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
def test_a_product_less_its_maximum_is_exactly_zero_there(cpu, operator, size):
    model = build(
        f"(float[N,M] x, float[M] w) => (float[N,M] y) {{ p = Mul (x, w) y = {operator} (p) }}"
    )
    agrees(model, {"x": normal(40, 8) * np.float32(size), "w": normal(8, seed=1)}, cpu=cpu)
