"""Einsum, as matrix products wherever it can be, and determinants."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor import layout
from onnxkiln.compiler.tensor.core import Tensor, View
from onnxkiln.compiler.tensor.expr import Op
from onnxkiln.compiler.tensor.maths import cast, reduce
from onnxkiln.compiler.tensor.movement import expand, reshape, squeeze, transpose
from onnxkiln.compiler.tensor.routines import Pivots
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import broadcast_shapes
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim
from onnxkiln.sizes.guards import ShapeError

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# The axes that an ellipsis stands for are labelled from the last, as broadcasting aligns them.
_HIDDEN = "."


class _Term(NamedTuple):
    """A tensor with a different label for each axis."""

    tensor: Tensor
    labels: list[str]


@lowers("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    inputs, output = _parse(equation, [x.rank for x in operands])
    terms = [_diagonal(of_kind(x, "iuf"), own) for x, own in zip(operands, inputs, strict=True)]
    sizes: dict[str, Dim] = {}
    for tensor, labels in terms:
        for label, size in zip(labels, tensor.shape, strict=True):
            (sizes[label],) = broadcast_shapes(guards(), (sizes.get(label, 1),), (size,))
    terms = [_Term(expand(x, [sizes[label] for label in own]), own) for x, own in terms]

    while len(terms) > 1:
        first, *others = terms
        # The partner that leaves the smallest result keeps a chain from becoming an outer product.
        partner = min(others, key=lambda other: _joint_size(first, other, sizes))
        others = [other for other in others if other is not partner]
        needed = {*output, *(label for other in others for label in other.labels)}
        terms = [_contract(first, partner, needed, sizes), *others]
    return _arranged(_summed(terms[0], set(output)), output)


def _parse(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    if left.count(",") + 1 != len(ranks):
        raise ModelError(f"the equation {equation!r} does not fit {len(ranks)} inputs")
    inputs = [_labels(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    used = [label for labels in inputs for label in labels]
    hidden = len({label for label in used if label.startswith(_HIDDEN)})
    if not arrow:
        right = "..." + "".join(sorted(c for c in used if c.isalpha() and used.count(c) == 1))
    output = _labels(right, sum(map(str.isalpha, right)) + hidden * ("..." in right))
    if len(set(output) & set(used)) < len(output):
        raise ModelError(f"the output of {equation!r} repeats a label, or has a new one")
    return inputs, output


def _labels(term: str, rank: int) -> list[str]:
    match = _TERM.fullmatch(term)
    if match is None:
        raise ModelError(f"{term!r} is not a valid term of an equation")
    before, ellipsis, after = match.groups()
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not ellipsis):
        raise ShapeError(f"the term {term!r} does not fit a tensor of rank {rank}")
    return [*before, *(f"{_HIDDEN}{n}" for n in reversed(range(hidden))), *after]


def _diagonal(x: Tensor, labels: list[str]) -> _Term:
    sizes: dict[str, Dim] = {}
    for label, size in zip(labels, x.shape, strict=True):
        sizes[label] = guards().equal(sizes.get(label, size), size)
    if len(sizes) == x.rank:
        return _Term(x, labels)
    distinct = list(sizes)
    view = View(x, [*sizes.values()], lambda at: [at[distinct.index(own)] for own in labels])
    return _Term(view, distinct)


def _joint_size(a: _Term, b: _Term, sizes: Mapping[str, Dim]) -> int:
    return layout.typical(dims.product(sizes[label] for label in {*a.labels} ^ {*b.labels}))


def _summed(term: _Term, needed: set[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    if not axes:
        return term
    kept = [label for label in term.labels if label in needed]
    return _Term(squeeze(reduce(Op.ADD, term.tensor, axes), *axes), kept)


def _arranged(term: _Term, labels: Sequence[str]) -> Tensor:
    return transpose(term.tensor, [term.labels.index(label) for label in labels])


def _contract(a: _Term, b: _Term, needed: set[str], sizes: Mapping[str, Dim]) -> _Term:
    a, b = _summed(a, {*needed, *b.labels}), _summed(b, {*needed, *a.labels})
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in needed]
    depth = [label for label in shared if label not in needed]
    rows, columns = ([label for label in x.labels if label not in shared] for x in (a, b))

    def matrices(term: _Term, *groups: list[str]) -> Tensor:
        joined = (dims.product(sizes[label] for label in group) for group in groups)
        arranged = _arranged(term, [*batch, *groups[0], *groups[1]])
        return reshape(arranged, [*(sizes[label] for label in batch), *joined])

    left, right = matrices(a, rows, depth), matrices(b, depth, columns)
    labels = [*batch, *rows, *columns]
    product = matmul(left, right) if depth else left * right
    return _Term(reshape(product, [sizes[label] for label in labels]), labels)


@lowers("Det")
def determinant(x: Tensor) -> Tensor:
    if x.rank < 2:
        raise ShapeError("a determinant needs a tensor of rank 2 or more")
    guards().equal(x.shape[-2], x.shape[-1], "a matrix of {} by {} has no determinant")
    pivots = Pivots(of_kind(x, "f"))
    diagonals = View(pivots, pivots.shape[:2], lambda at: (*at, at[1]))
    return reshape(cast(reduce(Op.MUL, diagonals, [1]), x.dtype), x.shape[:-2])
