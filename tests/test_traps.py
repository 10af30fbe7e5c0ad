"""Mistakes that other optimizers and engines have shipped, through the public interface."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxkiln
from tests.support.models import assert_close, save
from tests.support.traps import NAMES, trap

TARGETS = ["native", pytest.param("ort", marks=pytest.mark.slow)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", NAMES)
def test_gives_the_right_answer(name, target):
    case = trap(name)
    with onnxkiln.load(case.model, target=target) as session:
        assert (session.target, session.report.check.status) == (target, "passed")
        for inputs, expected in case.data:
            assert_close(session.run(inputs), expected)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_both_random_nodes_survive_preparing(target):
    model = trap("random_twins").model
    model.graph.output.append(onnx.helper.make_tensor_value_info("gap", 1, [64]))
    with onnxkiln.load(model, target=target) as session:
        first, second = (session.run({"x": np.zeros((1, 3), np.float32)})["gap"] for _ in range(2))
    assert first.any() and (first != second).any()


def test_both_random_nodes_survive_optimizing(tmp_path):
    onnxkiln.optimize(save(trap("random_twins").model, tmp_path), tmp_path / "out.onnx")
    operators = [node.op_type for node in onnx.load(tmp_path / "out.onnx").graph.node]
    assert operators.count("RandomUniform") == 2


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_large_fill_is_not_stored(target, tmp_path):
    source = save(trap("large_constant_of_shape").model, tmp_path)
    onnxkiln.optimize(source, tmp_path / "out.onnx")
    onnxkiln.prepare(source, tmp_path / "out.kiln", target=target)
    assert (tmp_path / "out.onnx").stat().st_size < 2**12
    assert (tmp_path / "out.kiln").stat().st_size < 2**20


@pytest.mark.parametrize("target", TARGETS)
def test_an_answer_does_not_depend_on_its_batch_mates(target):
    case = trap("batch_dependent_quantization")
    inputs, expected = case.data[0]
    with (
        onnxkiln.load(case.model, target=target) as session,
        onnxkiln.Batcher(session, max_batch=2, max_wait=5) as batcher,
    ):
        quiet, _loud = (batcher.submit({"x": inputs["x"] * scale}) for scale in (1, 100))
        assert_close(quiet.result(timeout=60), expected)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("fp16_")])
def test_narrowing_holds_in_real_float16_arithmetic(name, tmp_path):
    case = trap(name)
    samples = [inputs for inputs, _ in case.data]
    onnxkiln.optimize(save(case.model, tmp_path), tmp_path / "out.onnx", fp16=True, samples=samples)
    evaluator = ReferenceEvaluator(str(tmp_path / "out.onnx"))
    for inputs, expected in case.data:
        assert_close({"y": evaluator.run(None, inputs)[0]}, expected, 1e-2)
