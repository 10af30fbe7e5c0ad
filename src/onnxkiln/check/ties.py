"""Compares a model on both sides of its discrete choices.

A TopK, an ArgMax or a NonMaxSuppression turns a near tie into another order, and a quantizer
turns one into another level. From there on, two correct engines can differ by any amount. So the
candidate is built again with the tensors at those choices as outputs, and the reference runs with
them *pinned* to the candidate's values. Each pinned tensor is compared with what the reference
would have had in its place, so a real error still shows, before the choice or after it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.formats import Precision
from onnxkiln.base.specs import Array
from onnxkiln.check.compare import Rule, difference, is_float
from onnxkiln.check.reference import Reference
from onnxkiln.check.tolerance import BY_PRECISION, QUANTIZED_LIMIT
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.nodes import attribute, is_constant, operands, values_read, with_nested
from onnxkiln.graph.operators import operator

# Scores often have -1e4 or -1e9 added as a mask, which must not set the scale of the others' error.
_SCORES = Rule(exact=True, mask_magnitude=5e3)

# Engines that requantize differently can be a few levels apart in a few places. These weights turn
# the largest step, and the share of values that are over one level apart, into an error.
_ERROR_A_LEVEL = 1 / 32
_ERROR_IF_ALL_ARE_FAR = 10

# A quantized model's tolerance allows for values that cross to another level. With every quantizer
# pinned none can, so errors count for more.
_STRICTER_WITH_LEVELS_PINNED = BY_PRECISION[Precision.INT8] / QUANTIZED_LIMIT


@dataclass(frozen=True)
class _Site:
    """An input or an output of a node that makes a choice. `name` pairs it across models."""

    name: str
    node: ir.Node
    index: int
    is_input: bool

    @property
    def value(self) -> ir.Value:
        return operands(self.node)[self.index] if self.is_input else self.node.outputs[self.index]


def with_choices_exposed(model: ir.Model) -> ir.Model:
    """A copy that also outputs the tensors at its choices."""
    model = model.clone()
    facts = infer_model(model)
    for site in _sites(model):
        output, dtype = _expose(model.graph, site), facts[site.value].dtype
        if dtype is not None:
            output.dtype = dtype
    return model


def outputs_after_choices(model: ir.Model) -> set[str]:
    return set(_spread(model, {site.node: 0.0 for site in _sites(model)}))


def outputs_in_any_order(model: ir.Model) -> set[str]:
    """The outputs that depend on a TopK with `sorted=0`, which may be inside a subgraph."""
    holders = {
        node: 0.0
        for node in model.graph
        for each in with_nested(node)
        if operator(each).is_unsorted()
    }
    return set(_spread(model, holders))


class PinnedReference:
    """The reference, made to follow a candidate's choices. Raises ModelError as `Reference` does.

    `exposed` is one answer of the candidate, as built from `with_choices_exposed`.
    """

    def __init__(self, model: ir.Model, exposed: Mapping[str, Any]) -> None:
        self._model = model
        self._sites = [site for site in _sites(model) if _is_pinned(site)]
        quantizers = {node for node in model.graph.all_nodes() if _moves_levels(node)}
        are_pinned = bool(quantizers) and quantizers <= {site.node for site in self._sites}
        self._score_weight = _STRICTER_WITH_LEVELS_PINNED if are_pinned else 1.0
        pinned = model.clone()
        facts, self._dtypes = infer_model(pinned), {}
        for site in filter(_is_pinned, _sites(pinned)):
            dtype = facts[site.value].dtype or ir.DataType.from_numpy(exposed[site.name].dtype)
            self._dtypes[site.name] = dtype.numpy()
            _pin(pinned.graph, site, dtype)
        self._reference = Reference(pinned)

    def run(
        self, inputs: Mapping[str, Array], exposed: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, float]]:
        """The outputs, and for each the largest error at a choice that leads to it."""
        theirs = {name: exposed[name].astype(dtype) for name, dtype in self._dtypes.items()}
        ours = self._reference.run({**inputs, **{f"{n}/pinned": x for n, x in theirs.items()}})
        errors: dict[ir.Node, float] = {}
        for site in self._sites:
            error = _error(site, theirs, ours) * (self._score_weight if site.is_input else 1.0)
            errors[site.node] = max(errors.get(site.node, 0.0), error)
        outputs = {str(value.name): ours[str(value.name)] for value in self._model.graph.outputs}
        return outputs, _spread(self._model, errors)


def _sites(model: ir.Model) -> list[_Site]:
    """In the order of their nodes' names, which rewrites keep, and in the main graph only."""
    nodes = sorted(model.graph, key=lambda node: str(node.name))
    selections = [node for node in nodes if operator(node).chooses_from]
    quantizers = [
        node for node in nodes if operator(node).makes_levels and not is_constant(node.inputs[0])
    ]
    sites = []
    for place, node in enumerate([*selections, *quantizers]):
        inputs = range(operator(node).chooses_from)
        outputs = range(len(node.outputs)) if operator(node).returns_scores or not inputs else ()
        sites += [_Site(f"@choice{place}/in{index}", node, index, True) for index in inputs]
        sites += [_Site(f"@choice{place}/out{index}", node, index, False) for index in outputs]
    return sites


def _moves_levels(node: ir.Node) -> bool:
    return operator(node).quantizes() and not is_constant(node.inputs[0])


def _is_pinned(site: _Site) -> bool:
    """Equal scores give equal choices, so a TopK's outputs are pinned only for their order."""
    op = operator(site.node)
    return site.is_input or not op.returns_scores or op.is_unsorted()


def _expose(graph: ir.Graph, site: _Site) -> ir.Value:
    copy = ir.node("Identity", [site.value], outputs=[ir.Value(name=site.name)], name=site.name)
    graph.append(copy)
    graph.outputs.append(copy.outputs[0])
    return copy.outputs[0]


def _pin(graph: ir.Graph, site: _Site, dtype: ir.DataType) -> None:
    """Feed the site's readers from a new input, and output what they would have read."""
    value, given = site.value, ir.val(f"{site.name}/pinned", dtype)
    graph.inputs.append(given)
    if not site.is_input:
        copy = ir.node("Identity", [given], name=given.name)
        graph.insert_after(site.node, copy)
        value.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
        copy.outputs[0].name, value.name = value.name, f"{site.name}/own"
    _expose(graph, site)
    if site.is_input:
        site.node.replace_input_with(site.index, given)


def _error(site: _Site, theirs: Mapping[str, Array], ours: Mapping[str, Array]) -> float:
    actual, expected = theirs[site.name], ours[site.name]
    if actual.shape != expected.shape:
        return math.inf
    if operator(site.node).returns_scores and not site.is_input:
        indices, axis = f"{site.name[:-1]}1", attribute(site.node, "axis", -1)
        if theirs[indices].shape != actual.shape:
            return math.inf
        actual, expected = (
            np.take_along_axis(side[site.name], side[indices].argsort(axis), axis)
            for side in (theirs, ours)
        )
    if operator(site.node).chooses_from or is_float(expected):
        return difference(actual, expected, _SCORES).error
    return _level_error(actual, expected)


def _level_error(actual: Array, expected: Array) -> float:
    """A near tie moves a value by one level, as often up as down. Anything else is an error."""
    steps = actual.astype(np.int32) - expected
    if not steps.any():
        return 0.0
    outwards = steps * np.sign(expected - np.median(expected))  # A wrong scale shows here.
    return max(
        abs(float(steps.mean())),
        abs(float(outwards.mean())),
        float(np.abs(steps).max() - 1) * _ERROR_A_LEVEL,
        float(np.mean(np.abs(steps) > 1)) * _ERROR_IF_ALL_ARE_FAR,
    )


def _spread(model: ir.Model, errors: Mapping[ir.Node, float]) -> dict[str, float]:
    """For each output that one of these nodes leads to, the largest error among them."""
    reached: dict[ir.Value, float] = {}
    for node in model.graph:
        before = [reached[value] for value in values_read(node) if value in reached]
        if node in errors:
            before.append(errors[node])
        if before:
            reached |= dict.fromkeys(node.outputs, max(before))
    return {str(value.name): reached[value] for value in model.graph.outputs if value in reached}
