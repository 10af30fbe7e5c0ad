"""Faults that random graphs found, each cut down to what matters."""

import numpy as np
import pytest

from tests.support.models import build, normal
from tests.support.native import RUNNABLE_CPUS, agrees

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("wide", "narrow"), [("float", "int8"), ("int64", "int32")])
def test_a_last_vector_of_one_narrowed_element_writes_no_more(cpu, wide, narrow):
    to = {"int8": 3, "int32": 6}[narrow]
    model = build(f"({wide}[17] x) => ({narrow}[17] y) {{ y = Cast <to = {to}> (x) }}")
    inputs = {"x": (normal(17) * 9).astype({"float": np.float32, "int64": np.int64}[wide])}
    agrees(model, inputs, inputs, cpu=cpu)
