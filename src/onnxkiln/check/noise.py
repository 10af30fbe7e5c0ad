"""Measures how far rounding moves each element of a model's outputs.

An element that is small because its terms cancel has the noise of those terms, and one that is
small because the model scales it down does not. Only running the model tells them apart. So a copy
of it multiplies the operands of its nodes by factors near 1, which differ from run to run.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.specs import Array
from onnxkiln.check.compare import gaps, paired_tensors
from onnxkiln.check.reference import Reference, Sample
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.builder import Builder
from onnxkiln.graph.nodes import graphs, is_used, operands, values_read
from onnxkiln.graph.operators import Kind, ml, operator
from onnxkiln.graph.rewriting.editor import Editor, redirect_uses

MOST_RUNS = 16

_FLOAT = ir.DataType.FLOAT
_FLOATS = (_FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)

# Larger weights are left as they are, since noise in the other operand has the same effect.
_SMALL_WEIGHT = 1 << 16

# Functions such as Sigmoid are approximated to an absolute error, however small their result is.
_ABSOLUTE_SHARE, _LEAST_ABSOLUTE = 1e-3, 1e-7

_SETTINGS = "@noise/amplitude", "@noise/frequency", "@noise/absolute"


class Noise:
    """The noisy copy of one model. It is built at first use, and each run is made on demand."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._reference: Reference | None = None
        self._is_unloadable = False

    def movements(self, sample: Sample, amplitude: float) -> Iterator[dict[str, list[Array]]]:
        """For each run, how far each tensor of each output moved, with the sign.

        `amplitude` is the largest relative change of an operand. An output is left out of a run
        that changed its shape. Later runs then use less noise, and their movements are scaled up.
        """
        share = 1.0
        for run in range(MOST_RUNS):
            moved = self._run(sample.inputs, amplitude * share, run)
            found = {
                name: [gaps(*pair, scale=1 / share) for pair in pairs]
                for name in moved.keys() & sample.outputs.keys()
                if (pairs := paired_tensors(moved[name], sample.outputs[name])) is not None
            }
            yield found
            if len(found) < len(sample.outputs):
                share = max(share / 4, _LEAST_ABSOLUTE / amplitude)

    def _run(self, inputs: Mapping[str, Array], amplitude: float, run: int) -> dict[str, Any]:
        if self._is_unloadable:
            return {}
        frequency = np.random.default_rng(run).uniform(500, 1000) * (-1) ** run
        values = amplitude, frequency, max(amplitude * _ABSOLUTE_SHARE, _LEAST_ABSOLUTE)
        settings = {n: np.array(x, np.float32) for n, x in zip(_SETTINGS, values, strict=True)}
        try:
            self._reference = self._reference or Reference(_with_noise(self._model))
            return self._reference.run({**inputs, **settings})
        except ModelError:
            self._is_unloadable = True
        except InputError:
            pass  # The noise made a size or an index invalid.
        return {}


def _with_noise(model: ir.Model) -> ir.Model:
    model = model.clone()
    facts, varying = infer_model(model), _varying(model)
    model.opset_imports.setdefault("", 13)
    settings = [ir.val(name, _FLOAT, ir.Shape([])) for name in _SETTINGS]
    model.graph.inputs.extend(settings)
    editor, rng = Editor(model), np.random.default_rng(0)
    nodes = [node for node in model.graph.all_nodes() if operator(node).amplifies_error()]
    types = {x: facts[x].dtype for node in nodes for x in (*operands(node), *node.outputs)}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value in varying and (dtype := types[value]) in _FLOATS:
                writer = _Writer(facts.opset, *settings)
                node.replace_input_with(index, writer.scaled(value, dtype, rng.uniform(1, 1.5)))
                editor.insert(node, writer.nodes, writer.constants)
    for node in (node for node in nodes if operator(node).is_approximated()):
        for value in node.outputs:
            if value in varying and types[value] == _FLOAT and is_used(value):
                _shift(value, node, _Writer(facts.opset, *settings), editor)
    return model


class _Writer(Builder):
    def __init__(self, opset: int, amplitude: ir.Value, frequency: ir.Value, absolute: ir.Value):
        super().__init__(opset)
        self.amplitude, self.frequency, self.absolute = amplitude, frequency, absolute

    def scaled(self, x: ir.Value, dtype: ir.DataType, pitch: float) -> ir.Value:
        """x × (1 + amplitude × sin(frequency × pitch × log |x|)).

        As with real rounding, equal values stay equal, and the 0 and 1 of a mask stay exact.
        """
        size = self.op("Abs", x if dtype == _FLOAT else self.op("Cast", x, to=int(_FLOAT)))
        tiny = self.number(1e-30)  # It keeps the logarithm finite at 0 and at infinity.
        size = self.op("Add", self.op("Reciprocal", self.op("Add", size, tiny)), tiny)
        frequency = self.op("Mul", self.frequency, self.number(pitch))
        wave = self.op("Sin", self.op("Mul", self.op("Log", size), frequency))
        factor = self.op("Add", self.op("Mul", wave, self.amplitude), self.number(1))
        return self.op("Mul", x, factor if dtype == _FLOAT else self.op("Cast", factor, to=dtype))

    def number(self, number: float) -> ir.Value:
        return self.constant(number, np.float32)


def _shift(value: ir.Value, maker: ir.Node, writer: _Writer, editor: Editor) -> None:
    """Add the absolute error to a node's result."""
    error = writer.absolute
    shifted = writer.op("Add", error, error)
    redirect_uses(value, shifted)
    if isinstance(operator(maker), ml.Trees):  # Noise in its input misses the leaves' sum.
        largest = writer.op("ReduceMax", writer.op("Abs", value), keepdims=0)
        error = writer.op("Mul", writer.op("Mul", largest, writer.number(10)), error)
    writer.nodes.append(writer.nodes.pop(0))
    writer.nodes[-1].replace_input_with(0, value)
    writer.nodes[-1].replace_input_with(1, error)
    shifted.type, shifted.shape = value.type, value.shape
    shifted.name, value.name = value.name, editor.fresh_name(f"{value.name}/exact")
    editor.insert(maker, writer.nodes, writer.constants)
    maker.append(writer.nodes)


def _varying(model: ir.Model) -> set[ir.Value]:
    """The values that depend on the inputs' elements, and the small matrices of weights.

    The rest holds settings and arithmetic on shapes, which must stay exact.
    """
    varying = {value for graph in graphs(model.graph) for value in graph.inputs}
    varying -= {value for value in varying if value.is_initializer()}
    for node in model.graph.all_nodes():
        measures = operator(node).kind is Kind.MEASUREMENT
        if not measures and not varying.isdisjoint(values_read(node)):
            varying.update(node.outputs)
    for graph in graphs(model.graph):
        for value in graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and tensor.shape.rank() > 1 and tensor.size <= _SMALL_WEIGHT:
                varying.add(value)
    return varying
