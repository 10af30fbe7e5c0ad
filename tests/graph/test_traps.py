"""The clean-up on models that careless optimizers get wrong."""

import onnx
import onnx_ir as ir
import pytest

from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from onnxkiln.graph.signature import output_specs
from tests.support.models import assert_close, ort_answer
from tests.support.traps import NAMES, trap


def clean(name, **options):
    model = read_model(trap(name).model)
    clean_up(model, **options)
    return model


@pytest.mark.parametrize("portable", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_answers_stay_right(name, portable):
    proto = ir.to_proto(clean(name, portable=portable))
    onnx.checker.check_model(proto, full_check=True)
    for inputs, expected in trap(name).data:
        assert_close(ort_answer(proto, inputs), expected)


def test_both_random_nodes_survive():
    assert [node.op_type for node in clean("random_twins").graph].count("RandomUniform") == 2


@pytest.mark.parametrize("portable", [True, False])
def test_a_large_fill_is_not_stored(portable):
    assert ir.to_proto(clean("large_constant_of_shape", portable=portable)).ByteSize() < 1000


def test_a_stale_output_shape_is_corrected():
    assert output_specs(clean("stale_batch_annotation"))[0].shape == ("N", 6)
