import signal
import subprocess
import sys

import pytest

# Shifts every read of a plain Relu by some elements, as a wrong kernel would.
STRAY = """
import numpy as np
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.movement import remap
from tests.support.models import build
from tests.support.native import Native

lowers("Relu", since=17)(lambda x: remap(x, 0, x.shape[0], lambda at: at + {shift}))
native = Native(build("(float[N] x) => (float[N] y) {{ y = Relu(x) }}"))
for _ in range(2):
    native.run({{"x": np.ones(21, np.float32)}})
"""


@pytest.mark.slow
@pytest.mark.usefixtures("guard_pages")
@pytest.mark.parametrize(("shift", "status"), [(0, 0), (1, -signal.SIGSEGV), (-1, -signal.SIGSEGV)])
def test_a_read_one_element_outside_an_input_faults(shift, status):
    assert subprocess.run([sys.executable, "-c", STRAY.format(shift=shift)]).returncode == status
