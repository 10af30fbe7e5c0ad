"""Each operator has one record, and what a record claims agrees with the standard."""

import onnx
import onnx_ir as ir
import pytest

from onnxkiln.compiler.lowering import functions, operators  # noqa: F401
from onnxkiln.compiler.lowering.registry import LOWERINGS
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.fact import Unknown
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.operators import Kind, Role, operator
from onnxkiln.graph.operators.record import RECORDS
from onnxkiln.graph.operators.schemas import NEWEST_STUDIED, schema
from tests.support.models import build


def test_every_operator_that_can_be_lowered_has_a_record():
    standard = {(each.domain, each.name) for each in onnx.defs.get_all_schemas()}
    expanded = {key for key in standard if functions.has_body(*key, NEWEST_STUDIED)}
    assert (LOWERINGS.keys() | expanded) - RECORDS.keys() == set()


def test_no_record_is_of_an_operator_that_does_not_exist():
    unknown = {key for key in RECORDS if not schema(key[1], NEWEST_STUDIED, key[0])}
    assert unknown <= LOWERINGS.keys()


def test_every_attribute_that_became_an_input_is_named_by_its_record():
    for (domain, name), record in RECORDS.items():
        old, new = schema(name, 7, domain), schema(name, NEWEST_STUDIED, domain)
        if old and new and name != "Upsample":  # Its scales were a list of floats.
            inputs = [formal.name for formal in new.definition.inputs]
            moved = (old.attributes.keys() - new.attributes.keys()) & set(inputs)
            for attribute in moved - {"ratio"}:  # Dropout reads it only when it is training.
                assert record.former_attributes[inputs.index(attribute) - 1] == attribute


def test_an_operator_without_a_record_gets_the_cautious_answers():
    op = operator(ir.node("Gather", [ir.val("x"), ir.val("i")], domain="custom"))
    assert (op.kind, op.role(1), op.table(1)) == (Kind.OTHER, Role.OTHER, None)
    with pytest.raises(Unknown):
        op.shape()


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (10, "y = Pad <pads = [0, 1, 0, 2], value = 3.0> (x)"),
        (11, "y = Pad(x, pads, fill)"),
        (18, "y = Pad(x, pair, fill, last)"),
    ],
)
def test_pad_reads_the_same_in_every_opset(opset, body):
    constants = {"pads": [0, 1, 0, 2], "pair": [1, 2], "last": [-1], "fill": 3.0}
    model = read_model(build(f"(float[N,4] x) => (float[] y) {{ {body} }}", constants, opset=opset))
    pad = operator(model.graph[0], infer_model(model))
    assert (pad.widths(), pad.fill()) == ([(0, 0), (1, 2)], 3)
