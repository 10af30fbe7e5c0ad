"""Finds a model's KV caches, however they are spelled, and the rest of its `StateLayout`."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from onnxkiln.base.decoder import InputRole
from onnxkiln.base.state import Append, StateLayout
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.conventions import role_named, usual_pairs
from onnxkiln.graph.fact import FactTable
from onnxkiln.graph.nodes import (
    attribute,
    constant_tensor,
    graphs,
    made_by,
    operand,
    optional,
    subgraphs,
)
from onnxkiln.graph.operators import operator
from onnxkiln.graph.signature import clean_shape, input_specs, output_specs

Branches = tuple[tuple[ir.Node, bool], ...]  # The Ifs on the way, and the side that appends.


class Found(NamedTuple):
    append: Append
    branches: Branches
    window: int | None = None  # For a bounded cache: see `base.state.SlidingWindow`.


class _Cache(NamedTuple):
    """An output that continues an input. `node` makes it, as its output number `made`."""

    input: ir.Value
    output: ir.Value
    node: ir.Node
    made: int
    axis: int
    branches: Branches


def find_appends(model: ir.Model) -> list[Found]:
    """At most one for each output and each input. The axis must be free in the input."""
    return [
        Found(Append(str(cache.input.name), str(cache.output.name), cache.axis), cache.branches)
        for cache in _caches(model)
        if not operator(cache.node).cache_window()
    ]


def find_bounded_caches(model: ir.Model) -> list[Found]:
    """Those that start as one window, and that only their own operator looks into."""
    return [
        Found(Append(str(cache.input.name), str(cache.output.name), cache.axis), (), window)
        for cache in _caches(model)
        if (window := operator(cache.node).cache_window()) and not cache.branches
        if not isinstance(size := _declared(cache.input)[cache.axis], int) or size == window
        if _readers(cache.input) == [cache.node] and not _readers(cache.node.outputs[cache.made])
    ]


def find_windows(model: ir.Model) -> dict[str, int]:
    """The size of the window, for each output that is a cache of the latest positions only."""
    windows = {
        str(cache.output.name): operator(cache.node).cache_window() for cache in _caches(model)
    }
    return {name: window for name, window in windows.items() if window}


def state_layout(model: ir.Model) -> StateLayout:
    appends = tuple(found.append for found in find_appends(model))
    return StateLayout(appends, cache_sizes(model), find_placeholders(model, appends))


def cache_sizes(model: ir.Model) -> dict[str, list[int | None]]:
    """`StateLayout.sizes`: each head size that is left free, and the capacity of each window."""
    shapes = {cache: _declared(cache.input) for cache in _caches(model)}
    free = [
        cache
        for cache, shape in shapes.items()
        if not isinstance(shape[-1], int) and 0 < cache.axis < len(shape) - 1
    ]
    facts = infer_model(model) if free else FactTable()
    heads = {cache: _head_size(cache, facts) for cache in free}
    named = {shapes[cache][-1]: size for cache, size in heads.items() if size and shapes[cache][-1]}
    found = {}
    for cache, shape in shapes.items():
        sizes: list[int | None] = [None] * len(shape)
        if cache in heads:
            sizes[-1] = heads[cache] or named.get(shape[-1])
        sizes[cache.axis] = operator(cache.node).cache_window()
        if any(sizes):
            found[str(cache.input.name)] = sizes
    return found


def branch_of(node: ir.Node, side: bool) -> ir.Graph:
    branch: ir.Graph = attribute(node, "then_branch" if side else "else_branch")
    return branch


def _caches(model: ir.Model) -> list[_Cache]:
    found: dict[ir.Value, _Cache] = {}
    for output in model.graph.outputs:
        for node, made, given, axis, branches in _pasts(output):
            past = _before_casts(given)
            shape = _declared(past)
            fits = -len(shape) <= axis < len(shape) and (
                not isinstance(shape[axis], int) or operator(node).cache_window()
            )
            if fits and past in model.graph.inputs and past.const_value is None:
                found.setdefault(
                    past, _Cache(past, output, node, made, axis % len(shape), branches)
                )
                break
    return list(found.values())


def _pasts(present: ir.Value) -> Iterator[tuple[ir.Node, int, ir.Value, int, Branches]]:
    present = _before_casts(present)
    node, index = present.producer(), present.index()
    if node is None or index is None:
        return
    if made_by(present, "If"):
        for side in (True, False):
            for found, made, past, axis, branches in _pasts(branch_of(node, side).outputs[index]):
                yield found, made, past, axis, ((node, side), *branches)
    elif made_by(present, "Concat") and len(node.inputs) > 1:
        yield node, index, operand(node, 0), attribute(node, "axis", 0), ()
    elif index in (caches := operator(node).caches):
        position, axis = caches[index]
        if given := optional(node, position):
            yield node, index, given, axis, ()


def _head_size(cache: _Cache, facts: FactTable) -> int | None:
    op = operator(cache.node, facts)
    return op.input_width(1) if cache.node.op_type == "Concat" else op.head_size(cache.made)


def find_placeholders(model: ir.Model, appends: Sequence[Append]) -> tuple[str, ...]:
    """In a merged decoder, one branch computes a state. The other alone reads it, and gives none.

    Any other state that comes back empty is empty.
    """
    inputs = {str(value.name): value for value in model.graph.inputs}
    if not appends and InputRole.HAS_PAST not in map(role_named, inputs):
        return ()
    pairs, found = usual_pairs(input_specs(model), output_specs(model), appends), []
    for output in model.graph.outputs:
        given, name = _before_casts(output), str(output.name)
        if (node := made_by(given, "If")) is None or any(each.output == name for each in appends):
            continue
        for branch in subgraphs(node):
            if _is_always_empty(branch.outputs[given.index() or 0]) and (
                name not in pairs or _is_read_only_in(inputs[pairs[name]], set(graphs(branch)))
            ):
                found.append(name)
    return tuple(found)


def _is_always_empty(value: ir.Value) -> bool:
    maker = made_by(source := _before_casts(value), "Constant")
    tensor = constant_tensor(maker) if maker else source.const_value
    return 0 in _declared(value) if tensor is None else tensor.size == 0


def _readers(value: ir.Value) -> list[ir.Node]:
    """The nodes that use a value, or a cast of it."""
    return [
        reader
        for node, _ in value.uses()
        for reader in (
            _readers(node.outputs[0]) if made_by(node.outputs[0], "Identity", "Cast") else [node]
        )
    ]


def _is_read_only_in(value: ir.Value, inside: Collection[ir.Graph]) -> bool:
    """Converted float16 models cast each input before the If."""
    return all(
        node.graph in inside
        or (
            made_by(node.outputs[0], "Identity", "Cast")
            and _is_read_only_in(node.outputs[0], inside)
        )
        for node, _ in value.uses()
    )


def _before_casts(value: ir.Value) -> ir.Value:
    while (cast := made_by(value, "Identity", "Cast")) is not None:
        value = operand(cast, 0)
    return value


def _declared(value: ir.Value) -> tuple[int | str | None, ...]:
    return () if value.shape is None else clean_shape(value.shape)
