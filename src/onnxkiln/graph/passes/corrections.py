"""Respell the nodes that ONNX Runtime gets wrong, so that they mean the same on every runtime.

For a classifier of two classes, it compares one score with 0 or 0.5, by whether any weight is
negative. The libraries that train such models take the class with the higher score. And it ignores
the packed zero points of a MatMulNBits that has a `g_idx`.
"""

import numpy as np
import onnx_ir as ir

from onnxkiln.base.report import Rewrite
from onnxkiln.graph.builder import Builder
from onnxkiln.graph.nodes import constant, is_used, operand, optional
from onnxkiln.graph.operators import operator
from onnxkiln.graph.operators.contrib import MatMulNBits
from onnxkiln.graph.operators.ml import Classifier
from onnxkiln.graph.rewriting.editor import Editor, drop_constant

_OPSET_IF_NONE = 17


def correct_nodes(model: ir.Model) -> list[Rewrite]:
    """Rewrite in place, and return what was rewritten."""
    corrected = []
    for node in list(model.graph.all_nodes()):
        match op := operator(node):
            case Classifier() if len(op.labels) != 2 or len(node.outputs) != 2:
                continue
            case Classifier() if len(op.listed("intercepts")) == 1:
                _score_both_classes(op)
            case Classifier() if is_used(node.outputs[0]) and _may_contradict_scores(op):
                _take_label_from_scores(model, op)
            case MatMulNBits() if optional(node, 4) is not None and _has_packed_zeros(node):
                _unpack_zero_points(model, op)
            case _:
                continue
        corrected.append(Rewrite("correction", (node.name or "",)))
    return corrected


def _has_packed_zeros(node: ir.Node) -> bool:
    scales, zeros = (constant(optional(node, index)) for index in (2, 3))
    return scales is not None and zeros is not None and zeros.dtype == np.uint8


def _unpack_zero_points(model: ir.Model, op: MatMulNBits) -> None:
    """Store them as floats. A node whose sizes do not fit stays, for running it to name them."""
    scales, packed = (np.asarray(constant(op.node.inputs[index])) for index in (2, 3))
    rows, bits = op.attribute("N", 0), op.attribute("bits", 4)
    if rows < 1 or bits not in (2, 4, 8) or not packed.size or packed.size % rows:
        return
    zeros = (packed.reshape(rows, -1, 1) >> np.arange(0, 8, bits)) & (2**bits - 1)
    build, old = Builder(model.opset_imports.get("", _OPSET_IF_NONE)), operand(op.node, 3)
    floats = build.constant(zeros.reshape(rows, -1)[:, : scales.size // rows], scales.dtype)
    Editor(model).insert(op.node, [], build.constants)
    op.node.replace_input_with(3, floats)
    drop_constant(old)


def _score_both_classes(op: Classifier) -> None:
    """The first class scores `-s` in the standard's reference, but `1 - s` on ONNX Runtime."""
    for name in ("coefficients", "intercepts"):
        own = op.listed(name)
        op.node.attributes[name] = ir.AttrFloat32s(name, [*(-x for x in own), *own])


def _may_contradict_scores(op: Classifier) -> bool:
    if op.node.op_type == "SVMClassifier":  # With support vectors, the label is libsvm's vote.
        return not sum(op.listed("vectors_per_class"))
    is_margin = op.attribute("post_transform") == "LOGISTIC"
    weights = op.listed("class_weights", "class_weights_as_tensor")
    return len(set(op.listed("class_ids"))) == 2 or (is_margin and min(weights, default=-1) >= 0)


def _take_label_from_scores(model: ir.Model, op: Classifier) -> None:
    """label -> Gather(labels, ArgMax(scores))."""
    node, (label, scores), editor = op.node, op.node.outputs, Editor(model)
    build = Builder(model.opset_imports.setdefault("", _OPSET_IF_NONE))
    if isinstance(op.labels[0], str):
        labels = build.tensor(ir.StringTensor(np.array([x.encode() for x in op.labels], object)))
    else:
        labels = build.constant(op.labels, np.int64)
    scores.name = scores.name or editor.fresh_name("scores")
    best = build.op("Gather", labels, build.op("ArgMax", scores, axis=1, keepdims=0))
    editor.insert(node, build.nodes, build.constants)
    node.append(build.nodes)
    editor.redirect(label, best, rename=True)
    label.name = editor.fresh_name("unused_label")
