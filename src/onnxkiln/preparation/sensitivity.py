"""Which layers a lower precision hurts most, and how many of them must stay in float32.

Compiling once a layer would take too long. So the ranking comes from a simulation: the reference
runs a graph in which each layer's operands can be rounded by a switch. It only orders the layers.
Whether a choice meets the tolerance is always measured on the real build.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.formats import Format, Formats
from onnxkiln.base.report import Check
from onnxkiln.check.compare import largest_error
from onnxkiln.check.reference import Reference, Sample
from onnxkiln.graph.builder import Builder
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.names import Names, value_names
from onnxkiln.graph.nodes import attribute, constant
from onnxkiln.graph.passes.pipeline import clean_up
from onnxkiln.targets.job import Job

MOST_BUILDS = 4
MOST_SAMPLES = 8  # For the ranking. The check uses them all.


def rank_layers(
    source: Path, job: Job, layers: Formats, answers: Sequence[Sample]
) -> dict[str, float]:
    """Give the error that rounding each layer alone causes, the largest first."""
    model = read_model(source)
    clean_up(model, shapes=job.options.shapes, skip=job.options.skip, portable=False)
    errors = dict.fromkeys(layers, 0.0)
    names, switches = value_names(model), {}
    for node in list(model.graph.all_nodes()):
        if node.name in errors and len(node.inputs) >= 2:
            switches[node.name] = _add_switch(model, node, layers[node.name], names)
    chosen = answers[:: math.ceil(len(answers) / MOST_SAMPLES)]
    off = {switch: np.array(False) for switch in switches.values()}
    try:
        reference = Reference(model)
        for done, (layer, switch) in enumerate(switches.items(), 1):
            feeds = off | {switch: np.array(True)}
            errors[layer] = max(
                largest_error(reference.run({**answer.inputs, **feeds}), answer.outputs)
                for answer in chosen
            )
            job.progress(done / len(switches))
    except (ModelError, InputError):
        pass  # A poor ranking only keeps more layers in float32 than necessary.
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def fewest_to_keep(errors: Sequence[float], measured: Check, passes: Callable[[int], bool]) -> int:
    """Find how many of the ranked layers to keep, by bisection from an estimate.

    Keeping none has failed as `measured`. Keeping all is the answer if nothing tried passes.
    """
    failing, passing = 0, len(errors)
    count = _estimate(errors, measured)
    for _ in range(MOST_BUILDS):
        if passing - failing < 2:
            break
        count = min(max(count, failing + 1), passing - 1)
        if passes(count):
            passing = count
        else:
            failing = count
        count = (failing + passing) // 2
    return passing


def _estimate(errors: Sequence[float], measured: Check) -> int:
    """Independent errors add as squares. Their sum is scaled to the error that was measured."""
    squares = np.square(np.nan_to_num(errors, nan=1e9, posinf=1e9))
    if not (measured.error and measured.tolerance is not None and squares.sum()):
        return len(errors) // 2
    remaining = np.cumsum(squares[::-1])[::-1] / squares.sum()
    return int(np.count_nonzero(measured.error * np.sqrt(remaining) > measured.tolerance))


def _add_switch(model: ir.Model, node: ir.Node, format_: Format, names: Names) -> str:
    """Round both factors of `node` when a new input is true, and return that input's name."""
    switch = ir.val(names.fresh("round"), ir.DataType.BOOL, ir.Shape([]))
    model.graph.inputs.append(switch)
    for index in (0, 1):
        operand = node.inputs[index]
        assert operand is not None
        rounded, plain = _Branch(model.opset_imports[""]), _Branch(model.opset_imports[""])
        if format_ is Format.BF16:
            rounded.to_bfloat16(operand)
        else:
            rounded.to_int8(operand, _summed_axes(node, index))
        plain.op("Identity", operand)
        choice = ir.node(
            "If", [switch], {"then_branch": rounded.graph(names), "else_branch": plain.graph(names)}
        )
        choice.outputs[0].name = names.fresh("maybe_rounded")
        node.prepend(choice)
        node.replace_input_with(index, choice.outputs[0])
    return str(switch.name)


def _summed_axes(node: ir.Node, index: int) -> list[int]:
    """The axes of a factor that share one scale: those that the product sums over."""
    weights = constant(node.inputs[1])
    rank = 2 if weights is None else weights.ndim
    match node.op_type, index:
        case "Conv" | "ConvTranspose", 0:
            return [1]
        case "Conv", 1:
            return list(range(1, rank))
        case "ConvTranspose", 1:
            return [0]
        case "Gemm", _:
            return [1 - index if not attribute(node, ("transA", "transB")[index], 0) else index]
    return [-2 if index == 1 and rank > 1 else -1]


class _Branch(Builder):
    """A branch of an If. It rounds by arithmetic alone, which every opset has."""

    def number(self, value: float) -> ir.Value:
        return self.constant(value, np.float32)

    def to_bfloat16(self, x: ir.Value) -> None:
        """Veltkamp's split, which keeps the leading 8 of float32's 24 significant bits."""
        scaled = self.op("Mul", x, self.number(2**16 + 1))
        self.op("Sub", scaled, self.op("Sub", scaled, x))

    def to_int8(self, x: ir.Value, axes: list[int]) -> None:
        largest = self.with_axes("ReduceMax", self.op("Abs", x), axes)
        step = self.op("Div", self.op("Add", largest, self.number(1e-30)), self.number(127))
        levels = self.op("Floor", self.op("Add", self.op("Div", x, step), self.number(0.5)))
        self.op("Mul", levels, step)

    def graph(self, names: Names) -> ir.Graph:
        for value in (*self.constants, *(node.outputs[0] for node in self.nodes)):
            value.name = names.fresh("rounding")
        (result,) = self.nodes[-1].outputs
        result.dtype = ir.DataType.FLOAT
        return ir.Graph([], [result], nodes=self.nodes, initializers=self.constants, name="branch")
