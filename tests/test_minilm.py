"""The main job: a real transformer on the native engine."""

import numpy as np
import pytest

import onnxkiln
from tests.support.models import MINILM, assert_close, minilm_inputs, minilm_path, ort_answer
from tests.support.native import RUNNABLE_CPUS


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
def test_minilm_agrees_on_each_instruction_set(cpu, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CPU", cpu)
    with onnxkiln.load(MINILM, target="native") as session:
        assert session.report.check.status == "passed"
        fused = {rewrite.name for rewrite in session.report.rewrites}
        assert fused >= {"fuse_layer_norm", "fuse_gelu", "fused attention", "matmul epilogue"}
        for batch, length in [(1, 1), (1, 16), (3, 37), (2, 129), (1, 512)]:
            inputs = minilm_inputs(batch, length, padded=True)
            assert_close(session.run(inputs), ort_answer(minilm_path(), inputs), 1e-4)

        empty = {name: np.zeros((0, 5), np.int64) for name in inputs}
        assert session.run(empty)["last_hidden_state"].shape == (0, 5, 384)
        with pytest.raises(onnxkiln.InputError, match=r'"input_ids" is 30522, outside'):
            session.run(inputs | {"input_ids": np.full((1, 512), 30522)})
        with pytest.raises(onnxkiln.InputError, match=r'513 and 512 .* shape of "input_ids"'):
            session.run(minilm_inputs(1, 513))
