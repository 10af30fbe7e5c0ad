import numpy as np
import pytest

from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from tests.support.operators import graph


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("is_fed", [True, False])
def test_the_reference_survives_the_least_integer_over_minus_one(dtype, is_fed):
    least = np.iinfo(dtype).min
    operands = {"a": np.array([least, least, 7], dtype), "b": np.array([-1, 2, -1], dtype)}
    inputs = f"{dtype}[3] a, {dtype}[3] b" if is_fed else ""
    source = graph(inputs, "y0 = Div(a, b) y1 = Mod(a, b)", None if is_fed else operands)
    answer = Reference(read_model(source)).run(operands if is_fed else {})
    assert [x.tolist() for x in answer.values()] == [[least, least // 2, -7], [0, 0, 0]]
