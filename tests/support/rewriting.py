"""Clean a model up, and hold the result to the standard and to the source's answers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln.base.report import Rewrite
from onnxkiln.base.specs import Array
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.support.models import assert_close, normal, ort_answer


@dataclass
class Cleaned:
    proto: onnx.ModelProto
    operators: list[str]  # With those of subgraphs.
    rewrites: list[Rewrite]

    @property
    def reasons(self) -> str:
        return "\n".join(rewrite.reason for rewrite in self.rewrites if rewrite.reason)


def inputs_for(model: onnx.ModelProto, free: int) -> dict[str, Array]:
    """Every free size is `free`. Inputs that have a default are left out."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    inputs = {}
    for seed, info in enumerate(model.graph.input):
        tensor = info.type.tensor_type
        shape = [d.dim_value if d.HasField("dim_value") else free for d in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        values = normal(*shape, seed=seed + free)
        if info.name not in defaults:
            inputs[info.name] = np.asarray(values > 0 if dtype == np.bool_ else 3 * values, dtype)
    return inputs


def cleaned(
    source: onnx.ModelProto,
    sizes: Sequence[int] = (1, 3),
    feeds: Sequence[Mapping[str, Array]] | None = None,
    **options: Any,
) -> Cleaned:
    model = read_model(source)
    rewrites = clean_up(model, **options)
    assert not [each for each in rewrites if "malformed" in (each.reason or "")]
    proto = ir.to_proto(model)
    onnx.checker.check_model(proto, full_check=True)
    for inputs in [inputs_for(source, size) for size in sizes] if feeds is None else feeds:
        assert_close(ort_answer(proto, inputs), ort_answer(source, inputs), 1e-5)
    return Cleaned(proto, [node.op_type for node in model.graph.all_nodes()], rewrites)
