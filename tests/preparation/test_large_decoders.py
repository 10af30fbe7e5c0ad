"""The first load of a decoder whose weights are quantized in blocks."""

import numpy as np
import pytest

from benchmarks.decoders import Llama, random_llama
from onnxkiln.base.options import Options
from onnxkiln.base.ort import takes_files_in_memory
from onnxkiln.base.progress import counting
from onnxkiln.check import reference
from onnxkiln.graph.io.read import read_model
from onnxkiln.preparation import checker, early_baseline
from onnxkiln.preparation.build import prepare_and_check
from onnxkiln.targets.job import Job
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.ort_operators import levels, ort_graph

TINY = Llama(2, 64, 96, 300, 16, is_tied=False, heads=4, kv_heads=2)


def test_the_reference_starts_early_and_progress_keeps_moving(tmp_path, monkeypatch):
    for module in (reference, early_baseline):
        monkeypatch.setattr(module, "LARGE_MODEL_BYTES", 1)
    monkeypatch.setattr(checker, "Baseline", lambda *_, **__: pytest.fail("it was computed late"))
    random_llama(TINY, source := tmp_path / "model.onnx")
    (folder := tmp_path / "built").mkdir()
    shares = []
    manifest = prepare_and_check(
        "native", Job(source, Options(target="native"), shares.append), folder
    )
    assert manifest.report.check.status == "passed"
    assert shares == sorted(shares)
    assert len(set(shares)) > 40


def test_the_reference_multiplies_as_the_accuracy_level_says():
    weights = {"w": levels(np.uint8, 64, 4, 16), "s": normal(64, 4)}
    node = "y0 = ms.MatMulNBits<K = 128, N = 64, block_size = 32, accuracy_level = 4>(x, w, s)"
    model, inputs = ort_graph("float[N,128] x", node, weights), {"x": normal(3, 128)}
    found = reference.Reference(read_model(model)).run(inputs)
    assert_close(found, ort_answer(model, inputs), 1e-6 if takes_files_in_memory() else 2e-2)


def test_counted_progress_never_arrives():
    shares = []
    step = counting(shares.append, expected=10)
    for _ in range(1000):
        step()
    assert shares[4] == pytest.approx(0.45)
    assert 0.98 < shares[-1] < 1


def test_the_reference_takes_a_reshaped_table_without_a_node_that_copies_it():
    model = build(
        """(int64[N] ids) => (float[N,1024] y) {
            rows = Reshape(table, sizes)
            y = Gather(rows, ids)
        }""",
        {"table": normal(300, 32, 32), "sizes": [300, 1024]},
    )
    opened, inputs = reference.Reference(read_model(model)), {"ids": np.array([7, 299])}
    assert opened._weights["rows"].shape == (300, 1024)
    assert_close(opened.run(inputs), ort_answer(model, inputs), 0)
