"""A session calls a model with merged inputs by its original names."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln import InputError, KilnError
from onnxkiln.cli.app import status_of
from onnxkiln.runtime.session import executor_of
from tests.support.models import assert_close, build, normal, save
from tests.support.sessions import TARGETS

NAMES = ["a", "wide", "b", "c"]
WEIGHT = normal(8, 4)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def merged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("merged")
    model = build(
        """(float[N,1] a, float[N,5] wide, float[N,1] b, float[N,1] c) => (float[N,4] y) {
            joined = Concat<axis = 1>(a, b, c, wide)
            y = MatMul(joined, weight)
        }""",
        {"weight": WEIGHT},
    )
    onnxkiln.optimize(save(model, folder), folder / "merged.onnx", merge_inputs=True)
    return folder / "merged.onnx"


def case(rows):
    inputs = {n: normal(rows, 5 if n == "wide" else 1, seed=seed) for seed, n in enumerate(NAMES)}
    return inputs, {"y": np.hstack([inputs[name] for name in sorted(NAMES)]) @ WEIGHT}


@pytest.mark.parametrize("target", TARGETS)
def test_every_method_takes_the_original_names(merged, target, tmp_path):
    onnxkiln.prepare(merged, tmp_path / "model.kiln", target=target)
    with onnxkiln.load(tmp_path / "model.kiln") as session:
        assert [spec.name for spec in session.inputs] == NAMES
        for inputs, expected in map(case, (3, 0, 50, 2)):
            assert_close(session.run(inputs), expected)
        assert session.profile(inputs, runs=1).kernels
        assert_close(list(session.trace(inputs))[-1].outputs, expected)
        with pytest.raises(InputError, match=r'"b" has shape \(9, 1\)'):
            session.run(inputs | {"b": normal(9, 1)})

        [(stack, members)] = executor_of(session).signature.groups.items()
        stacked = {"wide": inputs["wide"], stack: np.stack([inputs[name] for name in members])}
        assert_close(session.run(stacked), expected)
    with pytest.raises(KilnError, match="closed"):
        session.run(inputs)


def test_the_command_generates_inputs_by_the_original_names(merged, tmp_path):
    np.save(tmp_path / "a.npy", normal(6, 1))
    flags = ["--target", "ort", "--shape", "b=6,1", "-o", str(tmp_path / "y.npy")]
    assert status_of(["run", str(merged), f"a={tmp_path / 'a.npy'}", *flags]) == 0
    assert np.load(tmp_path / "y.npy").shape == (6, 4)
