"""Finds out whether a statement can run inside a template, as its epilogue."""

from typing import NamedTuple

from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.operations import Template
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape, Symbol


class Relooping(NamedTuple):
    loops: tuple[Symbol, ...]  # Those of the template.
    indices: dict[Symbol, Dim]  # The statement's own loop indices, in terms of them.


def reloop(statement: Statement, template: Template, index: Shape) -> Relooping | None:
    """How `statement` follows the template's loops, if it reads each element once, at `index`.

    It does if its loops are the digits of the element's position, in some order.
    """
    if statement.is_serial:
        return None
    tracked = (layout.flatten(index, template.shape), *(loop.dim for loop in statement.loops))
    split = Statement(statement.loops, expr.make("probe", expr.INT64, sizes=tracked))
    split = split.without_divisions()
    position, *old_indices = split.store.dims

    by_weight: dict[Dim, Symbol] = {}
    for loop in split.loops:
        line = dims.linear(position, loop)
        if line is None or line[0] in by_weight:
            return None
        by_weight[line[0]], position = loop, line[1]
    if position != 0:
        return None

    loops = expr.loops_over(template.epilogue_extents)
    flat = layout.flatten(expr.index_of(loops), template.epilogue_extents)
    digits: dict[Symbol, Dim] = {}
    weight: Dim = 1
    while weight in by_weight:
        loop = by_weight.pop(weight)
        extent = expr.extent(loop)
        above = flat // (weight * extent) if by_weight else 0
        digits[loop], weight = flat // weight - above * extent, weight * extent
    if by_weight or weight != template.size:
        return None
    moved = map(dims.substitution(digits), old_indices)
    return Relooping(loops, dict(zip(statement.loops, moved, strict=True)))
