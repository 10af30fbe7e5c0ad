"""Decide which inputs are merged with which."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import InputError
from onnxkiln.base.merged import decode_mapping
from onnxkiln.base.specs import DType
from onnxkiln.graph.analysis.facts import infer_model
from onnxkiln.graph.names import Names
from onnxkiln.graph.nodes import attribute, operands
from onnxkiln.graph.signature import clean_shape
from onnxkiln.sizes.dims import Dim

_Axes = tuple[int | str | None, ...]


@dataclass(frozen=True)
class InputGroup:
    """Inputs to merge, at most `cap` into one. None in the shape stands for any free size."""

    dtype: DType
    shape: _Axes
    cap: int | None = None

    def takes(self, value: ir.Value) -> bool:
        axes = _axes(value)
        if value.dtype is None or value.dtype.numpy() != self.dtype or len(axes) != len(self.shape):
            return False
        pairs = zip(self.shape, axes, strict=True)
        return all(a == b or (a is None and not isinstance(b, int)) for a, b in pairs)


def parse_group(given: Any) -> InputGroup:
    """Read `(dtype, shape)`, `(dtype, shape, cap)` or `"float32:512,1:50"`."""
    try:
        dtype, shape, *rest = given.split(":") if isinstance(given, str) else given
        if isinstance(shape, str):
            words = [word.strip() for word in shape.split(",") if word.strip()]
            if len(words) == 1 and words[0][0] in "0123456789?":
                words = words[0].replace("×", "x").split("x")
            shape = [int(w) if w.isdecimal() else None if w in ("?", "-1") else w for w in words]
        (cap,) = rest or [None]
        kind = np.dtype("float32" if isinstance(dtype, str) and dtype == "float" else dtype)
        group = InputGroup(kind, tuple(shape), None if cap is None else int(cap))
    except (TypeError, ValueError):
        raise InputError(
            f"a group of inputs is a dtype, a shape and perhaps a cap, as in "
            f'"float32:512,1:50", not {given!r}'
        ) from None
    if group.cap is not None and group.cap < 2:
        raise InputError(f"the cap of a group of inputs must be at least 2, not {group.cap}")
    return group


def tie_free_axes(model: ir.Model, wanted: Sequence[InputGroup]) -> None:
    """Give one name to free axes of inputs that must be equal.

    They must if the user puts their inputs in one group or, given no groups, meet in a Concat.
    """
    facts, inputs = infer_model(model), _candidates(model)
    leaders: dict[Dim, Dim] = {}
    names: dict[Dim, int | str | None] = {}
    for value in inputs:
        names |= zip(facts[value].dims, _axes(value), strict=True)

    def leader(size: Dim) -> Dim:
        while size in leaders:
            size = leaders[size]
        return size

    def tie(values: Sequence[ir.Value], but: int | None = None) -> None:
        shapes = [shape for value in values if (shape := facts[value].shape)]
        for axis, column in enumerate(zip(*shapes, strict=False)):
            free = [size for size in column if size in names and not isinstance(size, int)]
            for size in free if but not in (axis, axis - len(shapes[0])) else ():
                if leader(size) != leader(free[0]):
                    leaders[leader(size)] = leader(free[0])

    for node in model.graph if not wanted else ():
        if node.op_type == "Concat" and not node.domain:
            tie(operands(node), but=attribute(node, "axis"))
    for group in wanted:
        tie([value for value in inputs if group.takes(value)])

    fresh = Names(name for name in names.values() if isinstance(name, str))
    for size in dict.fromkeys(map(leader, leaders)):
        names[size] = names[size] or fresh.fresh("size")
    for value in inputs:
        value.shape = ir.Shape([names[leader(size)] for size in facts[value].dims])


def find_groups(model: ir.Model, wanted: Sequence[InputGroup]) -> list[list[ir.Value]]:
    """Members are in the order in which Concats take them, so that those Concats can cancel."""
    candidates = dict.fromkeys(_candidates(model))
    concats = (node for node in model.graph if node.op_type == "Concat")
    joined = dict.fromkeys(v for node in concats for v in operands(node) if v in candidates)
    waiting = [value for value in joined | candidates if None not in _axes(value)]
    if not wanted:
        alike: dict[object, list[ir.Value]] = {}
        for value in waiting:
            alike.setdefault((value.dtype, _axes(value)), []).append(value)
        return [members for members in alike.values() if len(members) > 1]
    found = []
    for group in wanted:
        members = [value for value in waiting if group.takes(value)]
        if len(members) < 2:
            raise InputError(
                f"fewer than two inputs are {group.dtype} of shape {group.shape}, "
                "so that group cannot be merged"
            )
        waiting = [value for value in waiting if not group.takes(value)]
        cap = group.cap or len(members)
        found += [members[start : start + cap] for start in range(0, len(members), cap)]
    return [members for members in found if len(members) > 1]


def _candidates(model: ir.Model) -> list[ir.Value]:
    merged = decode_mapping(model.metadata_props)[0]
    return [
        value
        for value in model.graph.inputs
        if isinstance(value.type, ir.TensorType)
        and value.type.dtype != ir.DataType.STRING
        and value.type.dtype.bitwidth >= 8
        and value.shape is not None
        and value.const_value is None
        and not value.is_graph_output()
        and value.name not in merged
    ]


def _axes(value: ir.Value) -> _Axes:
    assert value.shape is not None
    return clean_shape(value.shape)
