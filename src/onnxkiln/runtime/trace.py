"""Looks inside the source model: its weights, and every tensor of a run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from onnxkiln.base.errors import CheckError, InputError, ModelError, UnsupportedError
from onnxkiln.base.notices import warn
from onnxkiln.base.options import Options
from onnxkiln.base.runner import Request
from onnxkiln.base.signature import unknown_name
from onnxkiln.base.specs import Array
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.nodes import graphs
from onnxkiln.runtime.opening import open_variant
from onnxkiln.store.cache import Cache

# The user traces in order to see how far values are off, so no error is too large to be shown.
_ANY_ERROR = 1e30


@dataclass(frozen=True)
class TracedNode:
    """One node of the source model, with its tensors by name, in the node's own order."""

    name: str
    op_type: str
    inputs: dict[str, Array]
    outputs: dict[str, Array]


def trace(
    source: Path,
    inputs: Mapping[str, Array],
    options: Options,
    target: str,
    threads: int,
    cache: Cache,
) -> list[TracedNode]:
    """Run a copy of the model in which every value is an output, so that no fusion hides one."""
    model = read_model(source)
    tensors = {name: _array_of(value) for name, value in _constants(model.graph)}
    made = [value for node in model.graph if node.op_type != "Constant" for value in node.outputs]
    model.graph.outputs.extend([each for each in made if each.name and not each.is_graph_output()])
    options = replace(options, target=target, tolerance=_ANY_ERROR, padding="keep")
    try:
        with closing(open_variant(model, options, threads, cache)) as handle, handle as variant:
            results = variant.runner.run(Request(inputs), threads)
    except (UnsupportedError, CheckError, ModelError) as error:
        warn(f"tracing on unoptimized ONNX Runtime, as {target} cannot show every value: {error}")
        results = Reference(model).run(inputs)
    tensors |= {**inputs, **results}

    def named(values: Iterable[ir.Value | None]) -> dict[str, Array]:
        names = (str(value.name) for value in values if value is not None)
        return {name: tensors[name] for name in names if name in tensors}

    return [
        TracedNode(node.name or "", node.op_type, named(node.inputs), named(node.outputs))
        for node in model.graph
    ]


def read_constant(source: Path, name: str) -> Array:
    """An initializer or the result of a Constant node. The main graph's hides a subgraph's."""
    everywhere = reversed(list(graphs(read_model(source).graph)))
    constants = dict(entry for graph in everywhere for entry in _constants(graph))
    if name not in constants:
        raise InputError(unknown_name("constant", name, constants))
    return _array_of(constants[name]).copy()


def _constants(graph: ir.Graph) -> Iterator[tuple[str, ir.Value]]:
    yield from graph.initializers.items()
    for node in graph:
        if node.op_type == "Constant" and not node.domain:
            yield str(node.outputs[0].name), node.outputs[0]


def _array_of(constant: ir.Value) -> Array:
    tensor = ir.convenience.get_const_tensor(constant)
    assert tensor is not None
    return tensor.numpy()
