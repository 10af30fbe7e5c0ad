"""Lowers a decoder a second time, as the step of a stream: `base.state.InPlace`.

Each past is a view of a buffer, and whichever operator appends to it writes into that buffer. Of
a merged decoder only the branch that appends is lowered. The logits are computed for the last rows
alone, as far back through the graph as operators work row by row.

Sliding windows are found in the tensors of a step. A model that has one is lowered once more, with
attention that starts at the window, and buffers that need not hold what comes before it.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.options import SLIDING_WINDOW
from onnxkiln.base.report import Rewrite
from onnxkiln.base.specs import DType, TensorSpec
from onnxkiln.base.state import SIZES, InPlace, SlidingWindow
from onnxkiln.compiler.lowering.driver import Subgraph, Walk
from onnxkiln.compiler.lowering.model import Lowered, declared_input, finished
from onnxkiln.compiler.lowering.types import widened
from onnxkiln.compiler.lowering.windows import WindowSearch, room_for, rows_of_window
from onnxkiln.compiler.select.formats import kv_cache_type
from onnxkiln.compiler.tensor.cache import Past, WindowRows, without_float_casts
from onnxkiln.compiler.tensor.core import Input, Tensor
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, UINT8
from onnxkiln.compiler.tensor.movement import replaced, take
from onnxkiln.compiler.tensor.scope import Scope, Settings, guards
from onnxkiln.compiler.tensor.sizes import size as size_in
from onnxkiln.graph.analysis.appends import Found, branch_of, find_placeholders
from onnxkiln.graph.analysis.decoder import input_roles
from onnxkiln.graph.analysis.tail import Shortened, row_wise_tail
from onnxkiln.graph.conventions import usual_pairs
from onnxkiln.graph.fact import FactTable
from onnxkiln.graph.operators import Operator, operator
from onnxkiln.graph.signature import input_specs
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim


class LoweredStep(NamedTuple):
    lowered: Lowered
    appended: list[Tensor]  # What it writes besides its outputs.
    description: InPlace
    pasts: Mapping[str, Past]  # By the name of the input.
    rewrites: Sequence[Rewrite] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class _StepWalk(Walk):
    sides: Mapping[ir.Node, bool]  # The side that each If must take.
    tail: Mapping[ir.Node, Shortened]  # These compute only the last `rows` of the logits.
    rows: Dim

    def _lower(self, node: ir.Node) -> Sequence[Tensor | None]:
        if node not in self.sides:
            return super()._lower(node)
        test = size_in(self.tensor(operator(node).operand(0)))
        guards().require(test if self.sides[node] else 1 - test, "this step appends nothing")
        return Subgraph(self, branch_of(node, self.sides[node]))()

    def _operand(self, op: Operator, value: ir.Value) -> Tensor:
        x = super()._operand(op, value)
        if op.node not in self.tail or value.producer() in self.tail:
            return x
        axis = self.tail[op.node].inputs.get(op.inputs.index(value))
        return x if axis is None else _last_rows(x, self.rows, axis)


def lower_step(
    model: ir.Model, settings: Settings, caches: Sequence[Found], whole: Lowered
) -> LoweredStep:
    """`whole` is the ordinary lowering. Raises UnsupportedError if an append cannot be in place."""
    appends = [found for found in caches if not found.window]
    if SLIDING_WINDOW in settings.skip:
        return _lower(model, settings, appends, whole, None)
    if appends and len(appends) < len(caches):  # Otherwise each step replaces the bounded ones.
        with contextlib.suppress(ModelError, UnsupportedError):
            return _lower_with_window(model, settings, caches, whole)
    return _lower_with_window(model, settings, appends or caches, whole)


def _lower_with_window(
    model: ir.Model, settings: Settings, caches: Sequence[Found], whole: Lowered
) -> LoweredStep:
    step = _lower(model, settings, caches, whole, None)
    search = WindowSearch(step.lowered, step.description.growth, input_roles(model))
    sizes, total = search.sizes(step.pasts), None
    if bounded := {found.append.input: found.window for found in caches if found.window}:
        if len(set(bounded.values())) > 1 or not bounded.items() <= sizes.items():
            raise UnsupportedError("its sliding-window caches are not all read through one window")
        sizes, present = bounded, step.pasts[next(iter(bounded))].present
        assert present is not None
        with step.lowered.scope.entered():
            total = _axis_of([present.length], step.lowered.inputs[1:], step.pasts, "all")
    if not sizes:
        return step._replace(rewrites=search.declined)
    size, axes = max(sizes.values()), {name: step.pasts[name].axis for name in sizes}
    window = SlidingWindow(size, room_for(size), axes, total)
    step = _lower(model, settings, caches, whole, window)
    return step._replace(rewrites=[Rewrite(SLIDING_WINDOW, tuple(sizes)), *search.declined])


def _lower(
    model: ir.Model,
    settings: Settings,
    appends: Sequence[Found],
    whole: Lowered,
    window: SlidingWindow | None,
) -> LoweredStep:
    with Scope(settings).entered() as scope:
        length, rows = dims.symbol("length"), dims.symbol("rows", low=1)
        origin = dims.symbol("origin")
        windows = (
            dict.fromkeys(window.axes, rows_of_window(window.size, length, origin))
            if window
            else {}
        )
        outputs = {spec.name: spec for spec in whole.specs}
        cached = {found.append.output for found in appends}
        values = [value for value in dict.fromkeys(model.graph.outputs) if value.name not in cached]
        state = usual_pairs(input_specs(model), whole.specs)
        logits = [
            value
            for value in values[:1]
            if value.name not in state and len(outputs[value.name or ""].shape or ()) == 3
        ]
        sides = {node: side for found in appends for node, side in found.branches}
        tail = row_wise_tail(_in_branch(logits[0], sides), -2, FactTable()) if logits else {}
        walk = _StepWalk(
            model.opset_imports, collections.ChainMap(), {}, sides=sides, tail=tail, rows=rows
        )
        cache_type = kv_cache_type(whole.scope.formats)
        halved = _encoder_caches(model, appends, state) if cache_type == FLOAT16 else ()
        inputs, pasts = _bind_inputs(
            model, walk, appends, outputs, length, cache_type, windows, halved
        )
        inputs.insert(0, Input(SIZES, UINT8, (length, rows, origin, 0), None))

        presents = [value for value in dict.fromkeys(model.graph.outputs) if value.name in cached]
        results = walk.finish(list(model.graph), [*values, *presents])
        appended, fed = [], {found.append.output: found.append.input for found in appends}
        for value, result in zip(presents, results[len(values) :], strict=True):
            present = pasts[fed[value.name or ""]].present
            if present is None or without_float_casts(result) is not present:
                raise UnsupportedError(f'"{value.name}" is not just its past and new positions')
            appended.append(present)
        counts = [present.length - length for present in appended]
        growth = _axis_of(counts, inputs[1:], pasts, "new")
        if logits and not tail:
            results[0] = _last_rows(results[0], rows, -2)
        lowered = finished(scope, walk, inputs, dict(zip(values, results, strict=False)), {})
        dtypes = {past.buffer.name: past.dtype.name for past in pasts.values()}
        written = [present.source for present in appended]
        return LoweredStep(lowered, written, InPlace(dtypes, growth, window, halved), pasts)


def _encoder_caches(
    model: ir.Model, appends: Sequence[Found], pairs: Mapping[str, str]
) -> tuple[str, ...]:
    """The float32 states that a merged decoder computes once, and then reads at every step."""
    placeholders = find_placeholders(model, [found.append for found in appends])
    names = {pairs.get(output) for output in placeholders}
    specs = (spec for spec in input_specs(model) if spec.name in names)
    return tuple(spec.name for spec in specs if spec.dtype == FLOAT32 and not spec.optional)


def _bind_inputs(
    model: ir.Model,
    walk: Walk,
    appends: Sequence[Found],
    outputs: Mapping[str, TensorSpec],
    length: Dim,
    cache_type: DType,
    windows: Mapping[str, WindowRows],
    halved: Sequence[str],
) -> tuple[list[Input], dict[str, Past]]:
    """The inputs, and each cache by the name of its input."""
    specs = {spec.name: spec for spec in input_specs(model)}
    by_input = {found.append.input: found.append for found in appends}
    growing = [found.append for found in appends if not found.window]
    axes = ((specs[append.input].shape or ())[append.axis] for append in growing)
    named_sizes = {axis: length for axis in axes if isinstance(axis, str)}
    capacity, window_capacity = dims.symbol("capacity"), dims.symbol("window_capacity")
    inputs, pasts = [], {}
    for value, spec in zip(model.graph.inputs, specs.values(), strict=True):
        given = declared_input(value, spec, named_sizes)
        if spec.name in halved:
            inputs.append(Input(spec.name, FLOAT16, given.shape, None))
            walk.bind(value, widened(inputs[-1]))
            continue
        if (append := by_input.get(spec.name)) is None:
            inputs.append(given)
            walk.bind(value, given)
            continue
        if given.dtype != spec.dtype:
            raise UnsupportedError(f'"{spec.name}" is of the narrow type {spec.dtype}')
        # A size that the input leaves free may be fixed in what is appended to it.
        later = outputs[append.output].shape or ()
        shape = [b if isinstance(b, int) else a for a, b in zip(given.shape, later, strict=True)]
        dtype = cache_type if spec.dtype == FLOAT32 else spec.dtype
        window = windows.get(spec.name)
        room = window_capacity if window else capacity
        inputs.append(Input(spec.name, dtype, replaced(shape, append.axis, room), None))
        past = pasts[spec.name] = Past(inputs[-1], append.axis, length, window)
        walk.bind(value, past if dtype == spec.dtype else widened(past))
    return inputs, pasts


def _axis_of(
    counts: Sequence[Dim], inputs: Sequence[Input], pasts: Mapping[str, Past], which: str
) -> tuple[str, int]:
    """The axis of an input that every count equals. It is found by trial, and then guarded."""
    buffers = {past.buffer for past in pasts.values()}
    sizes = {
        (x.name, axis): size
        for x in inputs
        if x not in buffers and x.default is None
        for axis, size in reversed([*enumerate(x.shape)])
    }
    free = sorted(dims.symbols(*sizes.values()), key=lambda symbol: symbol.serial)
    tried = dims.substitution(dict(zip(free, itertools.count(10_007, 10), strict=False)))
    for place, size in sizes.items():
        if all(
            tried(guards().simplest(count)) == tried(guards().simplest(size)) for count in counts
        ):
            for count in counts:
                guards().equal(count, size)
            return place
    raise UnsupportedError(f"no input has an axis that gives the number of {which} positions")


def _in_branch(output: ir.Value, sides: Mapping[ir.Node, bool]) -> ir.Value:
    """The value that gives an output, inside the branches that a step takes."""
    while (node := output.producer()) in sides and node is not None and not output.uses():
        output = branch_of(node, sides[node]).outputs[output.index() or 0]
    return output


def _last_rows(x: Tensor, rows: Dim, axis: int) -> Tensor:
    if x.rank < -axis:
        return x
    count = dims.minimum(x.shape[axis], rows)
    return take(x, x.rank + axis, x.shape[axis] - count, count)
