"""Real libraries, unchanged, under `patch`. `.ci/libraries-setup` installs them."""

import pytest

from benchmarks.libraries import LIBRARIES, trial
from benchmarks.suite import LIBRARIES_PYTHON


@pytest.mark.system
@pytest.mark.skipif(not LIBRARIES_PYTHON.exists(), reason="run .ci/libraries-setup")
@pytest.mark.parametrize("library", LIBRARIES)
def test_it_runs_on_the_native_engine_with_the_same_results(library):
    found = trial(library, rounds=0)
    assert (found["fallbacks"], found["runs_handed_over"]) == ([], 0)
    assert set(found["targets"]) == {"native"}
    assert found["difference"] <= 1e-3
