"""A gather whose indices only count through its table's axes moves nothing.

PyTorch builds attention masks this way. As a plain view, the mask shows that its rows stay apart.
"""

import onnx_ir as ir

from onnxkiln.graph.fact import Unknown, need
from onnxkiln.graph.nodes import attribute, made_by, operand, operands
from onnxkiln.graph.operators.generators import Range
from onnxkiln.graph.operators.movement import Unsqueeze
from onnxkiln.graph.operators.shape_rules import normalize_axes
from onnxkiln.graph.rewriting.rule import Outcome, Replacement, Site, rewrite
from onnxkiln.sizes.dims import Dim


@rewrite("GatherND")
def gather_grid_as_view(node: ir.Node, site: Site) -> Outcome:
    """x[arange(a)[:, None, None], arange(b)[None, None, :]] -> x[:, None, :], if x is a by b."""
    x, indices = operands(node)
    joined, rank = made_by(indices, "Concat"), site[indices].rank
    if (
        joined is None
        or attribute(node, "batch_dims")
        or attribute(joined, "axis") % rank != rank - 1
    ):
        return None
    axes, counts = zip(*(_counting(part, site) for part in operands(joined)), strict=True)
    added = [axis for axis in range(rank - 1) if axis not in axes]
    if counts != site[x].dims or list(axes) != sorted(set(axes) - {rank - 1}) or not added:
        return None
    sizes = dict(zip(axes, counts, strict=True))  # An Expand must not have repeated anything.
    need(site[indices].dims == (*(sizes.get(axis, 1) for axis in range(rank - 1)), len(axes)))
    return Replacement(site.with_axes("Unsqueeze", x, added))


def _counting(value: ir.Value, site: Site) -> tuple[int, Dim]:
    """The one axis along which a value counts 0, 1, 2 and so on, and how many numbers that is."""
    if node := made_by(value, "Range"):
        counter = site.read(Range, node)
        need(counter.numbers(0) == [0] and counter.numbers(2) == [1])
        return 0, site[value].dims[0]
    if node := made_by(value, "Expand"):
        axis, count = _counting(operand(node, 0), site)
        return axis + site[value].rank - site[operand(node, 0)].rank, count
    if node := made_by(value, "Unsqueeze"):
        axis, count = _counting(operand(node, 0), site)
        new = normalize_axes(site.read(Unsqueeze, node).numbers(1), site[value].rank)
        return [each for each in range(site[value].rank) if each not in new][axis], count
    raise Unknown
