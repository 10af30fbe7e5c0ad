"""Nodes that ONNX Runtime gets wrong are right on every target, and pass the check."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxkiln.check.baseline import Baseline
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.support.models import ort_answer
from tests.support.native import Native
from tests.support.tabular import one_node

ROWS = {"x": np.float32([[-1], [0.3], [1]])}
STUMP = {
    "nodes_treeids": [0] * 3,
    "nodes_nodeids": [0, 1, 2],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
    "nodes_featureids": [0] * 3,
    "nodes_values": [0.0] * 3,
    "nodes_truenodeids": [1, 0, 0],
    "nodes_falsenodeids": [2, 0, 0],
    "class_treeids": [0, 0],
    "class_nodeids": [1, 2],
}
POSITIVE_MARGINS = {"class_ids": [0, 0], "class_weights": [0.2, 0.9], "post_transform": "LOGISTIC"}
BOTH_CHANCES = {
    "class_treeids": [0] * 4,
    "class_nodeids": [1, 1, 2, 2],
    "class_ids": [0, 1, 0, 1],
    "class_weights": [0.8, 0.2, 0.1, 0.9],
}
LINE = {"coefficients": [1.0], "intercepts": [0.0]}
LINES = {"coefficients": [-1.0, 1.0], "rho": [0.0], "kernel_params": [0.0] * 3}


@pytest.mark.parametrize("labels", [[4, 7], ["no", "yes"]])
@pytest.mark.parametrize(
    ("operator", "attributes", "winners"),
    [
        ("TreeEnsembleClassifier", STUMP | POSITIVE_MARGINS, [1, 1, 1]),
        ("TreeEnsembleClassifier", STUMP | BOTH_CHANCES, [0, 1, 1]),
        ("LinearClassifier", LINE, [0, 1, 1]),
        ("SVMClassifier", LINES, [0, 1, 1]),
    ],
)
def test_the_label_agrees_with_the_scores(operator, attributes, winners, labels):
    kind = "strings" if "no" in labels else "int64s" if "Tree" in operator else "ints"
    attributes = attributes | {f"classlabels_{kind}": labels}
    source = one_node(operator, ROWS, ("label", "scores"), **attributes)
    native, portable = Native(source), read_model(source)
    clean_up(portable)
    for answer in native.run(ROWS), ort_answer(ir.to_proto(portable), ROWS):
        assert answer["scores"].argmax(1).tolist() == winners
        assert answer["label"].tolist() == [labels[winner] for winner in winners]
    assert Baseline(read_model(source), samples=[ROWS]).judge(native.run).status == "passed"
