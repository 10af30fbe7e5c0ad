"""What ONNX Runtime does not tell about a prepared model: its nodes' sources, and its sizes.

`GraphInfoBuilder` writes this while preparing. It is read only for a failure, a profile or a memory
limit. A size is a number, the key of a formula over the inputs' axes, or None if data decides it.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.errors import DeviceError, InputError, KilnError
from onnxkiln.base.options import dtype_named
from onnxkiln.base.ort import is_error, plain_message
from onnxkiln.base.report import StepTime
from onnxkiln.base.specs import Array
from onnxkiln.sizes.dims import SizeOp, apply

GRAPH_INFO = "graph_info.json"

EncodedDim = int | str | None
InputShapes = tuple[tuple[str, tuple[int, ...]], ...]

_NAMED_INPUTS = 6

_KERNEL_EVENT = "_kernel_time"
_CONTROL_FLOW = ("If", "Loop", "Scan")  # Their time is that of the nodes inside, which are listed.


class Node(NamedTuple):
    """A node of the graph that ONNX Runtime runs."""

    operator: str
    inputs: list[str]
    outputs: list[str]
    sources: list[str]  # The nodes of the source model that it stands for.
    weight: list[int] | None  # The shape of its second input, if that is a constant.
    indices: Sequence[str] = ()  # The inputs that name places in a table.


class GraphInfo:
    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.nodes = {name: Node(*node) for name, node in fields["nodes"].items()}
        self._values: dict[str, tuple[str, list[EncodedDim]]] = fields["values"]  # dtype and shape
        self._formulas: dict[str, Any] = fields["formulas"]
        self._live_bytes: list[EncodedDim] = fields["live_bytes"]
        self._producers = {name: node for node in self.nodes.values() for name in node.outputs}
        self._last_need: tuple[InputShapes, int] | None = None

    def check_memory(self, inputs: Mapping[str, Array], limit: int) -> None:
        """Refuse a run whose tensors alone exceed `limit`. Sizes that depend on data count as 0."""
        shapes, known = _shapes_of(inputs), self._last_need
        if known is None or known[0] != shapes:
            sizes = map(self._evaluator(shapes), self._live_bytes)
            known = self._last_need = shapes, max((size or 0 for size in sizes), default=0)
        if known[1] > limit:
            raise InputError(
                f"this run needs at least {known[1]:,} bytes of memory, and the limit is {limit:,}"
            )

    def empty_answer(self, inputs: Mapping[str, Array], names: Sequence[str]) -> list[Array] | None:
        """The outputs of an empty batch, on which many of ONNX Runtime's kernels give up."""
        shapes = _shapes_of(inputs)
        if not any(0 in shape for _, shape in shapes) or not set(names) <= self._values.keys():
            return None
        evaluate, answer = self._evaluator(shapes), []
        for dtype, shape in (self._values[name] for name in names):
            sizes = [size for size in map(evaluate, shape) if size is not None and size >= 0]
            if len(sizes) < len(shape) or 0 not in sizes:
                return None
            answer.append(np.empty(sizes, dtype_named(dtype)))
        return answer

    def explain(self, error: Exception, inputs: Mapping[str, Array]) -> KilnError:
        """Name the node that failed, the shapes that it met, and the inputs that lead to it."""
        message = plain_message(error)
        if is_error(error, "EPFail", "EngineError"):
            return DeviceError(f"the provider failed during the run: {message}")
        # Only the message names the node, once for each level of subgraphs. No API tells it.
        failures = list(
            re.finditer(r"running (\S+) node\. Name:'(.*?)' Status Message: ?", message)
        )
        if not failures:
            return InputError(f"ONNX Runtime cannot run the model on these inputs: {message}")
        (operator, name), cause = failures[-1].groups(), message[failures[-1].end() :]
        node = self.nodes.get(name) or Node(operator, [], [], [name], None)

        evaluate = self._evaluator(_shapes_of(inputs))
        shapes = ", ".join(self._describe(value, evaluate) for value in node.inputs if value)
        source = name if name in node.sources else node.sources[-1]
        failure = (
            f'node "{source}" ({operator}) failed on inputs of shapes {shapes or "?"}: {cause}'
        )

        about_indices = re.search(
            r"ind(ex|ice)|out of (data )?(bounds|range)", cause, re.IGNORECASE
        )
        misplaced = node.indices if about_indices else ()
        if culprits := self._origins(misplaced, inputs, through_shapes=False):
            return InputError(f"{_ranges(culprits, inputs)} an index out of range: {failure}")
        origins = self._origins(node.inputs, inputs, through_shapes=True) or list(inputs)
        given = (f'"{each}" {np.shape(inputs[each])}' for each in origins[:_NAMED_INPUTS])
        return InputError(f"{failure.rstrip('.')}. It depends on input {', '.join(given)}")

    def read_profile(self, path: Path) -> list[StepTime]:
        """Read the last run from a profile that ONNX Runtime wrote."""
        events = json.loads(path.read_bytes(), strict=False)
        start = max(event["ts"] for event in events if event["name"] == "model_run")
        steps = []
        for event in events:
            if event["ts"] < start or not event["name"].endswith(_KERNEL_EVENT):
                continue
            name, operator = event["name"].removesuffix(_KERNEL_EVENT), event["args"]["op_name"]
            if operator in _CONTROL_FLOW:
                continue
            node = self.nodes.get(name)
            steps.append(
                StepTime(
                    kernel=name,
                    operator=operator,
                    nodes=tuple(node.sources) if node else (name,),
                    start=(event["ts"] - start) / 1e6,
                    seconds=event["dur"] / 1e6,
                    flops=_flops(operator, event["args"], node.weight if node else None),
                )
            )
        return sorted(steps, key=lambda step: step.start)

    def _describe(self, value: str, evaluate: Callable[[EncodedDim], int | None]) -> str:
        if value not in self._values:
            return "?"
        return str(tuple(map(evaluate, self._values[value][1]))).replace("None", "?")

    def _origins(
        self, values: Sequence[str], inputs: Mapping[str, Array], *, through_shapes: bool
    ) -> list[str]:
        """The inputs that the values are computed from."""
        seen, waiting = set(values), list(values)
        while waiting:
            node = self._producers.get(waiting.pop())
            if node and (through_shapes or node.operator not in ("Shape", "Size")):
                waiting += set(node.inputs) - seen
                seen.update(node.inputs)
        return [name for name in inputs if name in seen and isinstance(inputs[name], np.ndarray)]

    def _evaluator(self, shapes: InputShapes) -> Callable[[EncodedDim], int | None]:
        given = dict(shapes)

        @functools.cache
        def value_of(size: int | str) -> Any:
            if isinstance(size, int):
                return size
            match self._formulas[size]:
                case ["axis", name, index]:
                    return given[name][index]
                case ["sum", *terms]:
                    return sum(math.prod(map(value_of, factors)) for factors in terms)
                case [operation, *operands]:
                    return apply(SizeOp(operation), *map(value_of, operands))

        def evaluate(size: EncodedDim) -> int | None:
            try:
                return None if size is None else int(value_of(size))
            except KeyError:  # An optional input that was left out.
                return None

        return evaluate


def _shapes_of(inputs: Mapping[str, Array]) -> InputShapes:
    return tuple((name, getattr(value, "shape", ())) for name, value in inputs.items())


def _ranges(names: Sequence[str], inputs: Mapping[str, Array]) -> str:
    def described(name: str) -> str:
        array = inputs[name]
        known = array.size and array.dtype.kind in "iuf"
        return f'"{name}" (values from {array.min()} to {array.max()})' if known else f'"{name}"'

    return f"input {' or '.join(map(described, names[:_NAMED_INPUTS]))} leads to"


def _flops(operator: str, event: dict[str, Any], weight: list[int] | None) -> int:
    """Twice the multiply-adds of a product or a convolution. Packed weights are not in `event`."""
    inputs, outputs = (
        [shape for typed in event.get(side, ()) for shape in typed.values()]
        for side in ("input_type_shape", "output_type_shape")
    )
    if not (inputs and inputs[0] and outputs and outputs[0]):
        return 0
    weight = weight or (inputs[1] if len(inputs) > 1 else None)
    if "Gemm" in operator:
        return 2 * math.prod(inputs[0]) * int(outputs[0][-1])
    if "MatMul" in operator:
        return 2 * math.prod(outputs[0]) * int(inputs[0][-1])
    if "Conv" in operator and weight:
        positions = inputs[0] if operator == "ConvTranspose" else outputs[0]
        return 2 * math.prod(positions) * math.prod(weight[1:])
    return 0
