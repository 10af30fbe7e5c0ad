"""The outputs of a small run are made beforehand, in the shapes of the last run's."""

import numpy as np
import pytest

from onnxkiln.base.errors import InputError
from onnxkiln.engine.run import Run
from tests.support.models import build, normal
from tests.support.native import Native, request

TABLE = normal(5, 3)
LOOKUP = build(
    "(int64[N] i) => (float[N,3] y, int64[N] j) { y = Gather(table, i) j = Neg(i) }",
    {"table": TABLE},
)


@pytest.fixture
def suspended(monkeypatch):
    """The runs that needed more than one native call."""
    runs, attach = [], Run.attach
    monkeypatch.setattr(Run, "attach", lambda *each: (runs.append(each[0]), attach(*each)))
    return runs


def test_each_run_has_its_own_answer_whatever_came_before(suspended):
    native, rng = Native(LOOKUP), np.random.default_rng(0)
    feeds = [rng.integers(5, size=size) for size in [2] * 12 + [3, 2, 0, 2] + [4] * 12]
    answers = [native.run({"i": i}) for i in feeds]
    assert len(suspended) == 6  # The first, and each one whose shapes are new.
    for i, answer in zip(feeds, answers, strict=True):
        assert list(answer) == ["y", "j"]
        np.testing.assert_array_equal(answer["y"], TABLE[i])
        np.testing.assert_array_equal(answer["j"], -i)

    last = {"i": feeds[-1]}
    assert list(native.program.run(request(last, outputs=["j"]), 2)) == ["j"]
    with pytest.raises(InputError, match="is 9, outside an axis of size 5"):
        native.run({"i": np.array([0, 9, 0, 0])})
    np.testing.assert_array_equal(native.run(last)["y"], TABLE[last["i"]])


def test_shapes_that_depend_on_data_are_never_assumed():
    native = Native(build("(float[6] x, int64[2] s) => (float[A,B] y) { y = Reshape(x, s) }"))
    for shape in [(2, 3)] * 10 + [(3, 2)]:
        assert native.run({"x": normal(6), "s": np.array(shape)})["y"].shape == shape
