"""Which layers a lower precision hurts most, and how many of them need a more exact format.

Compiling once a layer would take too long. So the ranking comes from a simulation: the reference
runs a graph in which each layer's operands can be rounded by a switch. It only orders the layers.
Whether a choice meets the tolerance is always measured on the real build.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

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

# The usual step between two levels, as a share of a row's root mean square.
_STEPS = {Format.INT16: 1 / 4100, Format.INT8: 1 / 48, Format.INT8_BLOCKS: 1 / 54}


class Effort(NamedTuple):
    """How hard to look for the fewest layers."""

    samples: int  # For the ranking. The check uses them all.
    groups: float  # If there are more layers than this, neighbours are ranked together.
    builds: int
    refines: bool  # Whether to go on after a build has passed.
    aim: float  # The share of the tolerance that the first build is meant to reach.


THOROUGH = Effort(samples=8, groups=math.inf, builds=4, refines=True, aim=1.0)
QUICK = Effort(samples=1, groups=16, builds=2, refines=False, aim=0.8)


def rank_layers(
    source: Path, job: Job, layers: Formats, answers: Sequence[Sample], effort: Effort = THOROUGH
) -> dict[str, float]:
    """Give the error that rounding each layer alone causes, the largest first."""
    model = read_model(source)
    clean_up(model, shapes=job.options.shapes, skip=job.options.skip, portable=False)
    errors = dict.fromkeys(layers, 0.0)
    names, switches = value_names(model), {}
    for node in list(model.graph.all_nodes()):
        if node.name in errors and len(node.inputs) >= 2:
            switches[node.name] = _add_switch(model, node, layers[node.name], names)
    chosen = answers[:: -math.ceil(len(answers) / effort.samples)]
    off, listed = {switch: np.array(False) for switch in switches.values()}, list(switches)
    size = max(math.ceil(len(listed) / effort.groups), 1)
    try:
        reference = Reference(model)
        for first in range(0, len(listed), size):
            group = listed[first : first + size]
            feeds = off | {switches[layer]: np.array(True) for layer in group}
            error = max(
                largest_error(reference.run({**answer.inputs, **feeds}), answer.outputs)
                for answer in chosen
            )
            errors |= dict.fromkeys(group, error / math.sqrt(len(group)))
            job.progress((first + len(group)) / len(listed))
    except (ModelError, InputError):
        pass  # A poor ranking only keeps more layers in float32 than necessary.
    return dict(sorted(errors.items(), key=lambda item: -item[1]))


def fewest_to_keep(
    errors: Sequence[float],
    measured: Check,
    passes: Callable[[int], bool],
    effort: Effort = THOROUGH,
) -> int:
    """Find how many of the ranked layers to keep, by bisection from an estimate.

    Keeping none has failed as `measured`. Keeping all is the answer if nothing tried passes.
    """
    failing, passing = 0, len(errors)
    count = _estimate(errors, measured, effort.aim)
    for _ in range(effort.builds):
        if passing - failing < 2 or (passing < len(errors) and not effort.refines):
            break
        count = min(max(count, failing + 1), passing - 1)
        if passes(count):
            passing = count
        else:
            failing = count
        count = (failing + passing) // 2
    return passing


def _estimate(errors: Sequence[float], measured: Check, aim: float) -> int:
    """Independent errors add as squares. Their sum is scaled to the error that was measured."""
    squares = np.square(np.nan_to_num(errors, nan=1e9, posinf=1e9))
    if not (measured.error and measured.tolerance is not None and squares.sum()):
        return len(errors) // 2
    remaining = np.cumsum(squares[::-1])[::-1] / squares.sum()
    # A check may also fail on one small column, while the error as a whole is within the tolerance.
    wanted = aim * min(measured.tolerance / measured.error, aim)
    return int(np.count_nonzero(np.sqrt(remaining) > wanted))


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
            rounded.to_levels(operand, _summed_axes(node, index), _STEPS[format_])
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

    def to_levels(self, x: ir.Value, axes: list[int], share: float) -> None:
        size = self.op("Sqrt", self.with_axes("ReduceMean", self.op("Mul", x, x), axes))
        step = self.op("Add", self.op("Mul", size, self.number(share)), self.number(1e-30))
        levels = self.op("Floor", self.op("Add", self.op("Div", x, step), self.number(0.5)))
        self.op("Mul", levels, step)

    def graph(self, names: Names) -> ir.Graph:
        for value in (*self.constants, *(node.outputs[0] for node in self.nodes)):
            value.name = names.fresh("rounding")
        (result,) = self.nodes[-1].outputs
        result.dtype = ir.DataType.FLOAT
        return ir.Graph([], [result], nodes=self.nodes, initializers=self.constants, name="branch")
