"""Faults that random graphs found, each cut down to what matters."""

import numpy as np
import pytest

from onnxkiln import InputError
from onnxkiln.graph.read import read_model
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
