"""`onnxkiln audit`: what would keep a model from running wholly and rightly on WebGPU?"""

from onnxkiln.base.errors import InputError
from onnxkiln.base.options import Shapes, checked_options
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import PASSES, clean_up
from onnxkiln.graph.webgpu.findings import Audit, audit_model
from onnxkiln.graph.webgpu.kernels import DEFAULT_BUFFERS
from onnxkiln.graph.webgpu.pipeline import check_buffers
from onnxkiln.runtime.lookup.origin import source_of
from onnxkiln.runtime.lookup.source import Model


def audit(
    model: Model,
    target: str = "webgpu",
    *,
    max_buffers: int = DEFAULT_BUFFERS,
    shapes: Shapes | None = None,
) -> Audit:
    """Predict how the model, as it stands, would run. Findings are returned, not raised.

    Args:
        model: Anything that `load` takes.
        target: Where it is to run. Only "webgpu" can be audited.
        max_buffers: The storage buffers that one shader may bind.
        shapes: Sizes for the free axes of inputs, as if the model had been exported with them.
    """
    if target != "webgpu":
        raise InputError(f'only the target "webgpu" can be audited, not "{target}"')
    check_buffers(max_buffers)
    pinned = checked_options(shapes=shapes).shapes
    source = source_of(model)  # Its files last as long as it does.
    graph = read_model(source.path())
    # With every pass skipped, this only pins the shapes and turns Constant nodes into weights.
    clean_up(graph, shapes=pinned, skip=PASSES)
    return audit_model(graph, max_buffers)
