"""Real programs in other languages, unchanged, under `exec`. `.ci/exec-setup` installs them."""

import numpy as np
import pytest

from benchmarks.commands import INSTALLED, TITLES, trial
from tests.support.launching import table_of


@pytest.mark.system
@pytest.mark.skipif(not (INSTALLED / "complete").exists(), reason="run .ci/exec-setup")
def test_they_run_on_the_native_engine_with_the_same_results():
    for key in TITLES:  # In one test, since two of them share a prepared model.
        theirs, ours = trial(key, 1, is_launched=False), trial(key, 1, "--wait", is_launched=True)
        [(_, target, runs, remark)] = table_of(ours)
        assert (target, remark) == ("native", "") and runs > 0, key
        assert ours.printed["facts"] == theirs.printed["facts"] and theirs.printed["values"], key
        np.testing.assert_allclose(ours.printed["values"], theirs.printed["values"], atol=1e-4)
