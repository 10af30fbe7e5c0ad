"""Loads a model again without the names of its axes.

Exporters often give one name to axes that differ in size, and ONNX Runtime accepts that. Our
kernels rely on the names, so such inputs need a model that was prepared without them.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from onnxkiln.compat.errors import OnlyOnnxRuntimeCan
from onnxkiln.compat.node_args import without_axis_names
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.opening import open_variant
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.store.cache import Cache


def load_with_unnamed_axes(
    session: Session, source: Callable[[], str | bytes], options: Mapping[str, Any]
) -> Session:
    """`source` gives the session's ONNX model, and `options` are those that it was loaded with."""
    from onnxkiln.preparation.interpreter import obstacle_to_preparing

    if not options["wait"]:
        # This does not stall the program, but a copy in memory cannot reach external data.
        return load(without_axis_names(source()), **options)
    if not options.get("prepare", True) or obstacle_to_preparing():
        raise OnlyOnnxRuntimeCan
    import onnx_ir as ir

    from onnxkiln.graph.io.read import read_model
    from onnxkiln.graph.signature import pin_shapes

    with executor_of(session).handle as loaded:
        chosen = loaded.options
    named = source()
    model = read_model(Path(named) if isinstance(named, str) else named)
    pin_shapes(model, chosen.shapes)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [size if isinstance(size, int) else None for size in value.shape]
            )
    handle = open_variant(model, chosen, session.threads, Cache(options.get("cache_dir")))
    return Session(handle, session.threads)
