"""Opens a source model on ONNX Runtime as it is, and describes it without importing onnx."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxkiln.base.decoder import InputRole
from onnxkiln.base.errors import InputError, UnsupportedError
from onnxkiln.base.options import Options, Shapes, dtype_named
from onnxkiln.base.protobuf import payloads_at
from onnxkiln.base.specs import TensorSpec, clean_axis
from onnxkiln.base.state import StateLayout
from onnxkiln.base.system import local_name
from onnxkiln.engine.ort import OrtRunner
from onnxkiln.graph.conventions import role_named
from onnxkiln.store.files import BufferFiles, Files, pin
from onnxkiln.targets.manifest import Interface
from onnxkiln.targets.ort import usable_providers
from onnxkiln.targets.ort.opening import describe_session, open_session, runner_for
from onnxkiln.targets.ort.providers import WEBGPU
from onnxkiln.targets.target import Json

if TYPE_CHECKING:
    from onnxkiln.targets.ort.graph_info import GraphInfo

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_ABOUT = ("producer_name", "graph_name", "domain", "description", "graph_description", "version")

# Fields of onnx.proto: model.graph, graph.input, value.name, and value.type.tensor_type.shape.
_GRAPH, _INPUT, _NAME, _SHAPE = 7, 11, 1, (2, 1, 2)


def open_unprepared(
    files: Files, name: str, options: Options, threads: int
) -> tuple[OrtRunner, Interface, Json]:
    """Return a runner, and the interface and details of a manifest.

    `name` is the model among `files`, which must not change.
    """
    files = pin(files)
    # WebGPU can be silently wrong on a graph that was not fitted to it.
    providers = [each for each in usable_providers(options) if each[0] != WEBGPU]
    runner = runner_for(
        lambda given: open_session(_model(files, name), given, providers), _no_graph
    )
    session = runner.session(threads)
    return runner, _interface(session, files.view(name), options.shapes), describe_session(session)


def _model(files: Files, name: str) -> Path | bytes:
    if not (isinstance(files, BufferFiles) and len(files.names) == 1):
        return files.folder() / local_name(name)
    view = files.view(name)
    is_whole = isinstance(view.obj, bytes) and len(view.obj) == len(view)
    return bytes(view.obj if is_whole else view)  # Whole bytes are not copied.


def _no_graph() -> "GraphInfo":
    from onnxkiln.targets.ort.graph_info import GraphInfo

    return GraphInfo({"nodes": {}, "values": {}, "formulas": {}, "live_bytes": []})


def _interface(session: Any, model: memoryview, pins: Shapes) -> Interface:
    required, optional = session.get_inputs(), session.get_overridable_initializers()
    # ONNX Runtime gives a scalar and a tensor of unknown rank the same shape.
    ranked = set(_ranked_inputs(model)) if not all(each.shape for each in required) else set()
    inputs = [_spec(each, each.name in ranked) for each in required]
    inputs += [_spec(each, ranked=True, optional=True) for each in optional]
    about = session.get_modelmeta()
    outputs = tuple(_spec(each, ranked=False) for each in session.get_outputs())
    # Without the graph, a merged decoder is known only by the input that picks its branch.
    is_merged = any(role_named(each.name) is InputRole.HAS_PAST for each in inputs)
    return Interface(
        inputs=_pinned(inputs, pins),
        outputs=outputs,
        metadata=dict(about.custom_metadata_map),
        about={name: getattr(about, name) for name in _ABOUT},
        rows_dependent="the model is still being prepared",
        state=StateLayout(
            placeholders=[each.name for each in outputs if is_merged and ".encoder." in each.name]
        ),
    )


def _spec(edge: Any, ranked: bool, optional: bool = False) -> TensorSpec:
    kind, _, element = edge.type.removesuffix(")").partition("(")
    if kind != "tensor":
        return TensorSpec(edge.name, np.dtype(object), None, kind == "optional")
    try:
        dtype = dtype_named(_DTYPES.get(element, element))
    except (TypeError, ImportError):
        raise UnsupportedError(f'NumPy has no type for "{edge.name}", a {edge.type}') from None
    shape = tuple(map(clean_axis, edge.shape)) if edge.shape or ranked else None
    return TensorSpec(edge.name, dtype, shape, optional)


def _ranked_inputs(model: memoryview) -> Iterator[str]:
    for value in payloads_at(model, (_GRAPH, _INPUT)):
        if list(payloads_at(value, _SHAPE)):
            yield from (bytes(name).decode() for name in payloads_at(value, (_NAME,)))


def _pinned(inputs: Sequence[TensorSpec], pins: Shapes) -> tuple[TensorSpec, ...]:
    """Fix the sizes that preparing will fix, so that both models accept the same inputs."""
    shapes = {spec.name: spec.shape for spec in inputs}
    named: dict[object, int] = {}
    for name, sizes in pins.items():
        declared = shapes.get(name)
        if declared is None or len(declared) != len(sizes):
            raise InputError(f'the shape given for "{name}" does not fit the model as it is')
        pairs = list(zip(declared, sizes, strict=True))
        for axis, size in pairs:
            known = axis if isinstance(axis, int) else named.get(axis, size)
            if size is not None and size != known:
                raise InputError(f'the shape given for "{name}" does not fit the model as it is')
            if size is not None and isinstance(axis, str):
                named[axis] = size
        shapes[name] = tuple(axis if size is None else size for axis, size in pairs)
    return tuple(
        TensorSpec(
            spec.name, spec.dtype, shape and tuple(named.get(a, a) for a in shape), spec.optional
        )
        for spec, shape in zip(inputs, shapes.values(), strict=True)
    )
