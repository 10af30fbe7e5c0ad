"""Loads a changed copy of a session's source model. It is prepared and cached like any other."""

import tempfile
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxkiln.base.options import Options
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.io.write import write_model
from onnxkiln.graph.signature import pin_shapes
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import Session


def load_variant(model: ir.Model, options: Options, threads: int, **changes: Any) -> Session:
    """Load `model` with the options of its original, but for `changes`."""
    with tempfile.TemporaryDirectory(prefix="onnxkiln-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "model.onnx")
        write_model(model, path)
        return load(path, threads=threads, **vars(options) | changes)


def load_with_unnamed_axes(source: Path, options: Options, threads: int) -> Session:
    """Load the model so that no two of its free sizes need agree."""
    model = read_model(source)
    pin_shapes(model, options.shapes)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [axis if isinstance(axis, int) else None for axis in value.shape]
            )
    return load_variant(model, options, threads)
