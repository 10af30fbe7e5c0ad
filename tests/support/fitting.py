"""Fit a model to WebGPU or float16 in this process, and hold the result to the standard."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxkiln.base.report import Rewrite
from onnxkiln.base.specs import Array
from onnxkiln.graph.half.convert import narrow_to_half
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from onnxkiln.graph.webgpu.pipeline import fit_webgpu
from tests.support.models import assert_close, ort_answer


def fitted(
    source: onnx.ModelProto, shapes: Mapping[str, Sequence[int]] | None = None, **options: Any
) -> tuple[onnx.ModelProto, list[Rewrite]]:
    model = read_model(source)
    clean_up(model, shapes=shapes or {})
    rewrites = fit_webgpu(model, **options)
    return _checked(model), rewrites


def halved(
    source: onnx.ModelProto, samples: Sequence[Mapping[str, Array]], **options: Any
) -> tuple[onnx.ModelProto, dict[str, str]]:
    """Without a clean-up, so that the graph is narrowed as the test spelled it."""
    model = read_model(source)
    kept = narrow_to_half(model, samples, **options)
    return _checked(model), kept


def assert_same_answers(
    result: onnx.ModelProto,
    source: onnx.ModelProto,
    *samples: Mapping[str, Array],
    tolerance: float = 0,
) -> None:
    for inputs in samples:
        assert_close(ort_answer(result, inputs), ort_answer(source, inputs), tolerance)


def operators(model: onnx.ModelProto) -> Counter[str]:
    return Counter(node.op_type for node in ir.from_proto(model).graph.all_nodes())


def _checked(model: ir.Model) -> onnx.ModelProto:
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    return proto
