"""Hands nodes that have no lowering to ONNX Runtime, as one host call.

The call carries a small model of those nodes, with their weights. ONNX Runtime's shape inference
gives its results their types and sizes, and every run checks them.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.ort import IR_VERSION, plain_message, unoptimized_session
from onnxkiln.base.specs import DType
from onnxkiln.compiler.lowering.containers import is_container
from onnxkiln.compiler.lowering.narrow import WIDE
from onnxkiln.compiler.lowering.types import SUPPORTED
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import STRING, UINT8
from onnxkiln.compiler.tensor.strings import string_numbers
from onnxkiln.engine.host import ORT_STEP
from onnxkiln.graph.nodes import constant as constant_of
from onnxkiln.graph.nodes import graphs, subgraphs, values_read, with_nested
from onnxkiln.sizes.dims import Dim

# The types that pass between the two engines, by ONNX Runtime's names for them.
_TYPES = {
    f"tensor({ir.DataType.from_numpy(dtype).name.lower()})": dtype
    for dtype in SUPPORTED - WIDE.keys()
} | {"tensor(string)": STRING}

_Result = tuple[DType, list[Dim | str]]  # A string names a size that only the call can tell.


class Delegated(NamedTuple):
    nodes: Sequence[ir.Node]
    tensors: dict[ir.Value, Tensor]


def delegate(
    nodes: Sequence[ir.Node], tensor_of: Callable[[ir.Value], Tensor], opsets: Mapping[str, int]
) -> Delegated:
    """Take the first of `nodes`, and as many after it as it takes to leave only plain tensors."""
    count = 1
    while True:
        step = _Step(nodes[:count], tensor_of, opsets)
        results = step.infer()
        not_tensors = {value for value, result in results.items() if result is None}
        if not not_tensors:
            return Delegated(nodes[:count], step.call({v: r for v, r in results.items() if r}))
        readers = [at for at, node in enumerate(nodes) if not not_tensors.isdisjoint(_reads(node))]
        if any(value.is_graph_output() for value in not_tensors) or max(readers, default=0) < count:
            raise UnsupportedError("it gives no tensor of a known type and rank")
        count = max(readers) + 1


class _Step:
    def __init__(
        self,
        nodes: Sequence[ir.Node],
        tensor_of: Callable[[ir.Value], Tensor],
        opsets: Mapping[str, int],
    ) -> None:
        self._tensor_of, self._opsets = tensor_of, opsets
        self._nodes: dict[ir.Node, None] = {}
        self._inputs: dict[ir.Value, Tensor] = {}
        self._weights: dict[ir.Value, onnx.TensorProto] = {}
        self._size_names: dict[Dim, str] = {}
        for node in nodes:
            self._add(node)
        inside = {inner for node in nodes for inner in with_nested(node)}
        self._outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]

    def _add(self, node: ir.Node) -> None:
        """A value that cannot be passed, such as a sequence, is made again inside the step."""
        for value in _reads(node):
            if (maker := value.producer()) in self._nodes:
                continue
            if (weight := constant_of(value)) is not None:
                self._weights[value] = numpy_helper.from_array(weight, value.name)
            elif (x := self._tensor_of(value)).dtype in _TYPES.values() and not is_container(x):
                self._inputs[value] = x
            elif maker is not None:
                self._add(maker)
            else:
                raise UnsupportedError(f'"{value.name}" cannot be passed to ONNX Runtime')
        self._nodes[node] = None

    def infer(self) -> dict[ir.Value, _Result | None]:
        """Only the length of a value's Shape tells a scalar from a tensor of unknown rank."""
        types = [output.type for output in self._described(self._model())]
        tensors = [v for v, name in zip(self._outputs, types, strict=True) if name in _TYPES]
        found = {output.name: output for output in self._described(self._model(tensors))}
        sizes = {name: size for size, name in self._size_names.items()}

        def result(value: ir.Value) -> _Result | None:
            output, rank = found[value.name], found[f"{value.name}/shape"].shape
            if rank == [len(output.shape)]:
                axes = output.shape
            elif value.shape is not None:
                axes = [None] * len(value.shape)
            else:
                return None
            return _TYPES[output.type], [
                axis if isinstance(axis, int) else sizes.get(axis, f"{value.name}[{at}]")
                for at, axis in enumerate(axes)
            ]

        return dict.fromkeys(self._outputs) | {value: result(value) for value in tensors}

    def call(self, results: Mapping[ir.Value, _Result]) -> dict[ir.Value, Tensor]:
        if any(dtype == STRING for dtype, _ in results.values()):
            string_numbers("")  # Register one string, so that runs keep a table of them.
        model = constant(np.frombuffer(self._model(), UINT8))
        given = host(ORT_STEP, [model, *self._inputs.values()], [*results.values()], state={})
        return dict(zip(results, given, strict=True))

    def _model(self, measured: Sequence[ir.Value] = ()) -> bytes:
        shapes = [helper.make_node("Shape", [str(v.name)], [f"{v.name}/shape"]) for v in measured]
        outputs = [*(value.name for value in self._outputs), *(node.output[0] for node in shapes)]
        graph = helper.make_graph(
            [*map(ir.serde.serialize_node, self._nodes), *shapes],
            "step",
            [self._declared(value, tensor) for value, tensor in self._inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in outputs],
            list(self._weights.values()),
        )
        opsets = [helper.make_opsetid(*each) for each in {"": 17, **self._opsets}.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        return bytes(model.SerializeToString())

    def _declared(self, value: ir.Value, x: Tensor) -> onnx.ValueInfoProto:
        names = self._size_names
        shape = [
            n if isinstance(n, int) else names.setdefault(n, f"n{len(names)}") for n in x.shape
        ]
        dtype = ir.DataType.STRING if x.dtype == STRING else ir.DataType.from_numpy(x.dtype)
        return helper.make_tensor_value_info(str(value.name), dtype, shape)

    def _described(self, model: bytes) -> list[Any]:
        try:
            return list(unoptimized_session(model, 1).get_outputs())
        except Exception as error:  # ONNX Runtime's errors have no base class of their own.
            raise UnsupportedError(plain_message(error)) from error


def _reads(node: ir.Node) -> Iterable[ir.Value]:
    """Its inputs, and what its subgraphs capture."""
    own = {graph for body in subgraphs(node) for graph in graphs(body)}
    return [value for value in values_read(node) if value.graph not in own]
