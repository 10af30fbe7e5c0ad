"""A model as WebAssembly in wasmtime, without the cache, the check or the files of an export."""

import tempfile
from pathlib import Path

from onnxkiln.base.cpu import resolve_cpu
from onnxkiln.base.formats import Precision
from onnxkiln.compiler.build import compile_model
from onnxkiln.compiler.select.formats import plan_formats
from onnxkiln.engine.image import Image
from onnxkiln.exporting.web.binding import WebModel
from onnxkiln.exporting.web.module import link_module
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up

LEVELS = ["relaxed-simd", "simd128"]


class NeedsPython(Exception):
    """The model has a host call, so no export takes it."""


def in_wasm(model, level, precision="f32"):
    graph, cpu = read_model(model), resolve_cpu(level)
    clean_up(graph, portable=False)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image")  # It starts with its weights.
        with path.open("wb") as file:
            formats = plan_formats(graph, cpu, Precision(precision))
            compile_model(graph, file, cpu=cpu, formats=formats)
        header = Image(memoryview(path.read_bytes())).header
        if any(call.function != "random.key" for call in header.host_calls):
            raise NeedsPython
        return WebModel(link_module(header, stamp=b""), path)
