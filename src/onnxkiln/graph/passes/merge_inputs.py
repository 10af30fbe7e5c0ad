"""Replace many inputs of one type and shape by one input, which is their `numpy.stack`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.base.merged import METADATA_KEY, decode_mapping, encode_mapping
from onnxkiln.base.report import Rewrite
from onnxkiln.graph.analysis.facts import Facts
from onnxkiln.graph.nodes import attribute, operands
from onnxkiln.graph.passes.input_groups import InputGroup, find_groups
from onnxkiln.graph.passes.reshapes import constant_target
from onnxkiln.graph.rewriting.editor import Editor, redirect_uses
from onnxkiln.graph.rewriting.rule import Site
from onnxkiln.graph.signature import clean_shape
from onnxkiln.sizes.dims import Shape

_NAME = "merge_inputs"


def merge_inputs(model: ir.Model, wanted: Sequence[InputGroup] = ()) -> list[Rewrite]:
    """Merge the `wanted` groups or, given none, all that there are. See `tie_free_axes` first."""
    graph, editor, facts = model.graph, Editor(model), Facts(model)
    found = find_groups(model, wanted)
    if not found:
        return [Rewrite(_NAME, (), "no two inputs are known to have the same type and shape")]
    earlier, order = decode_mapping(model.metadata_props)
    groups, order = dict(earlier), order or [value.name or "" for value in graph.inputs]
    stacks = {}
    for members in found:
        first = members[0]
        assert first.shape is not None and first.dtype is not None
        stacked = ir.Value(
            name=editor.fresh_name(f"merged_{len(groups)}"),
            type=ir.TensorType(first.dtype),
            shape=ir.Shape([len(members), *clean_shape(first.shape)]),
        )
        groups[stacked.name or ""] = [member.name or "" for member in members]
        stacks[stacked] = members

    places = {m: (stacked, i) for stacked, group in stacks.items() for i, m in enumerate(group)}
    for node in list(graph):
        if node.op_type == "Concat" and not node.domain:
            _cancel_concat(node, places, stacks, Site(facts, True), editor)
    for stacked, members in stacks.items():
        _split_again(stacked, members, Site(facts, True), editor, graph)
    graph.inputs[:] = list(dict.fromkeys(places[v][0] if v in places else v for v in graph.inputs))
    model.metadata_props[METADATA_KEY] = encode_mapping(groups, order)
    return [Rewrite(_NAME, tuple(groups[stacked.name or ""])) for stacked in stacks]


def _cancel_concat(
    concat: ir.Node,
    places: dict[ir.Value, tuple[ir.Value, int]],
    stacks: dict[ir.Value, list[ir.Value]],
    site: Site,
    editor: Editor,
) -> None:
    """Neighbours in a stack that are neighbours in the Concat need not be parted at all."""
    parts: list[ir.Value] = []
    for run in _runs(operands(concat), places):
        shape, axis = site[run[0]].shape or (), attribute(concat, "axis")
        if len(run) == 1 or not -len(shape) <= axis < len(shape):
            parts += run
            continue
        axis %= len(shape)
        if not _can_join(len(run), shape, axis, site):
            parts += run
            continue
        stacked, start = places[run[0]]
        if len(run) < len(stacks[stacked]):
            stacked = _slice(stacked, start, start + len(run), site)
        parts.append(_join(stacked, len(run), shape, axis, site))
    if site.nodes:
        joined = parts[0] if len(parts) == 1 else site.like(concat, *parts)
        editor.insert(concat, site.nodes, site.constants)
        editor.redirect(concat.outputs[0], joined, rename=True)
        editor.remove(concat, cascade=False)


def _runs(
    values: Sequence[ir.Value], places: dict[ir.Value, tuple[ir.Value, int]]
) -> Iterator[list[ir.Value]]:
    def offset(entry: tuple[int, ir.Value]) -> object:
        position, value = entry
        return (places[value][0], places[value][1] - position) if value in places else position

    for _, run in itertools.groupby(enumerate(values), offset):
        yield [value for _, value in run]


def _target(count: int, shape: Shape, axis: int) -> list[int] | None:
    moved = (*shape[:axis], count, *shape[axis:])
    return constant_target(moved, (*shape[:axis], count * shape[axis], *shape[axis + 1 :]))


def _can_join(count: int, shape: Shape, axis: int, site: Site) -> bool:
    # Before opset 14, Reshape cannot be told a size that may be 0.
    return site.opset >= 14 or _target(count, shape, axis) is not None


def _join(stacked: ir.Value, count: int, shape: Shape, axis: int, site: Site) -> ir.Value:
    """What a Concat along `axis` makes of the `count` members of `stacked`."""
    moved = stacked
    if axis:
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape) + 1)]
        moved = site.op("Transpose", stacked, perm=order)
    if (target := _target(count, shape, axis)) is not None:
        return site.op("Reshape", moved, site.constant(target, np.int64))
    sizes = _slice(site.op("Shape", stacked), 1, len(shape) + 1, site)
    factors = site.constant([count if i == axis else 1 for i in range(len(shape))], np.int64)
    return site.op("Reshape", moved, site.op("Mul", sizes, factors), allowzero=1)


def _slice(x: ir.Value, start: int, end: int, site: Site) -> ir.Value:
    if site.opset < 10:
        return site.op("Slice", x, starts=[start], ends=[end])
    return site.op("Slice", x, site.constant([start], np.int64), site.constant([end], np.int64))


def _split_again(
    stacked: ir.Value, members: Sequence[ir.Value], site: Site, editor: Editor, graph: ir.Graph
) -> None:
    needed = {index: member for index, member in enumerate(members) if member.uses()}
    if not needed:
        return
    shape, count = site[members[0]].dims, len(members)
    rows = shape[0] if shape else 0
    pieces: Sequence[ir.Value]
    if len(needed) == count and isinstance(rows, int) and rows and _can_join(count, shape, 0, site):
        equal = {"num_outputs": count} if site.opset >= 18 else {}
        pieces = site.node("Split", [_join(stacked, count, shape, 0, site)], equal, count).outputs
    else:
        pieces = [site.op("Gather", stacked, site.constant(index, np.int64)) for index in needed]
    for member, piece in zip(needed.values(), pieces, strict=True):
        piece.name = member.name
        redirect_uses(member, piece)
    editor.insert(graph[0], site.nodes, site.constants)
