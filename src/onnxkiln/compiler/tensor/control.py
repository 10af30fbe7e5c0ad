"""Branches, loops and host calls, built from Python functions that make their bodies."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.movement import copy, row_major
from onnxkiln.compiler.tensor.operations import (
    Assembly,
    Attention,
    Block,
    Branch,
    Carried,
    HostCall,
    Repeat,
    Template,
)
from onnxkiln.compiler.tensor.routines import Routine
from onnxkiln.engine.plan import LARGEST_SIZE
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape, Symbol
from onnxkiln.sizes.guards import literal

Arm = Callable[[], Sequence[Tensor]]
# Given the turn's number and the carried tensors: whether to go on, the next ones, those to stack.
Body = Callable[[Dim, Sequence[Tensor]], tuple[Dim, Sequence[Tensor], Sequence[Tensor]]]


class RanksDiffer(UnsupportedError):
    """The two arms of a branch give tensors of different ranks."""

    def __init__(self, test: Dim, arms: tuple[Arm, Arm]) -> None:
        super().__init__("its branches give outputs of different ranks")
        self.test, self.arms = test, arms


def owned(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each tensor, row-major memory that the present scope writes, and that no other shares."""
    claimed: dict[Tensor, None] = {}
    for tensor in tensors:
        base = row_major(tensor)
        written = isinstance(base, Computed | Template | Attention | Assembly | Routine)
        written = written and not base.fixed
        # An empty tensor can be viewed in sizes that were still unknown when it was made.
        early = not dims.symbols(*tensor.shape) <= dims.symbols(*base.shape)
        if base in claimed or early or not written or base.serial < scope.current().serial:
            base = copy(tensor)
            base.fixed = False
        claimed[base] = None
    return list(claimed)


def branch(test: Dim, yes: Arm, no: Arm) -> list[Tensor]:
    """What `yes` makes if `test` is positive, and what `no` makes otherwise."""
    if dims.at_most(1, test) or dims.at_most(test, 0):
        return list(yes() if dims.at_most(1, test) else no())
    built = []
    for arm, other, avoided in ((yes, no, 1 - test), (no, yes, test)):
        try:
            with scope.nested() as inner:
                tensors = arm()
                built.append((inner, tensors, owned(tensors)))
        except RanksDiffer:  # An inner fork means nothing outside its arm, so this one goes first.
            raise RanksDiffer(test, (yes, no)) from None
        except ModelError as error:
            # Exporters leave branches that no input could get through. Taking one is the error.
            reason = literal(str(error))
            scope.guards().require(avoided, f"these inputs take a branch that fails ({reason})")
            return list(other())

    (_, first, _), (_, second, _) = built
    if [tensor.dtype for tensor in first] != [tensor.dtype for tensor in second]:
        raise ModelError("the branches give different numbers or types of outputs")
    if any(a.rank != b.rank for a, b in zip(first, second, strict=True)):
        raise RanksDiffer(test, (yes, no))
    choices: dict[tuple[Dim, Dim], Symbol] = {}

    def size(a: Dim, b: Dim) -> Dim:
        return a if a == b else choices.setdefault((a, b), _new_size()).dim

    shapes = [tuple(map(size, a.shape, b.shape)) for a, b in zip(first, second, strict=True)]
    yes_block, no_block = (
        Block(inner, stored, {symbol: pair[side] for pair, symbol in choices.items()})
        for side, (inner, _, stored) in enumerate(built)
    )
    operation = Branch(test, (yes_block, no_block))
    return [operation.add_result(x.dtype, shape) for x, shape in zip(first, shapes, strict=True)]


def _new_size() -> Symbol:
    return Symbol("size", high=LARGEST_SIZE)


def repeat(limit: Dim, going: Dim, initial: Sequence[Tensor], body: Body) -> list[Tensor]:
    """Run `body` at most `limit` times, while it says to go on.

    Gives the last carried tensors, and then each stacked one with the turns as its first axis.
    """
    sources = [row_major(tensor) for tensor in initial]
    counter = Symbol("turn", high=LARGEST_SIZE)
    flag = Symbol("going", -LARGEST_SIZE, LARGEST_SIZE)
    # Sizes are taken to stay as they are until the body shows otherwise.
    changing: dict[tuple[int, int], Symbol] = {}
    while True:
        shapes = [
            [
                changing[n, axis].dim if (n, axis) in changing else size
                for axis, size in enumerate(x.shape)
            ]
            for n, x in enumerate(initial)
        ]
        carried = [Carried(x.dtype, shape) for x, shape in zip(initial, shapes, strict=True)]
        with scope.nested() as inner:
            try:
                again, following, stacked = body(counter.dim, carried)
            except RanksDiffer:
                raise UnsupportedError("the rank of its body's output is not fixed") from None
            changed = _changed_axes(carried, following) - set(changing)
            if changed:
                changing |= {place: _new_size() for place in changed}
                continue
            invariant = _guard_invariant_sizes(stacked, counter, since=counter.serial)
            # The loop copies its results, so one may be both carried and stacked.
            stored = [*owned(following), *owned(stacked)]
            break

    start = {new: initial[n].shape[axis] for (n, axis), new in changing.items()}
    onward = {new: following[n].shape[axis] for (n, axis), new in changing.items()}
    start |= {flag: going, **dict.fromkeys(invariant.values(), 0)}
    onward |= {flag: again, **{symbol: size for size, symbol in invariant.items()}}
    loop = Repeat(counter, limit, flag, start, sources, carried, Block(inner, stored, onward))
    finals = [loop.add_result(x.dtype, x.shape) for x in carried]
    # A loop that never stops early is known to take `limit` turns.
    complete = dims.at_most(1, going) and dims.at_most(1, again)
    turns = dims.maximum(limit, 0) if complete else counter.dim
    return finals + [
        loop.add_result(
            x.dtype, (turns, *(invariant[n].dim if n in invariant else n for n in x.shape))
        )
        for x in stacked
    ]


def _changed_axes(before: Sequence[Tensor], after: Sequence[Tensor]) -> set[tuple[int, int]]:
    if [(x.dtype, x.rank) for x in before] != [(x.dtype, x.rank) for x in after]:
        raise UnsupportedError("a carried value changes its type or rank from turn to turn")
    return {
        (number, axis)
        for number, (old, new) in enumerate(zip(before, after, strict=True))
        for axis in range(old.rank)
        if old.shape[axis] != new.shape[axis]
    }


def _guard_invariant_sizes(
    stacked: Sequence[Tensor], counter: Symbol, since: int
) -> dict[Dim, Symbol]:
    """A symbol for each size of a stacked tensor that only the body knows. It may not change."""
    invariant: dict[Dim, Symbol] = {}
    for size in (size for tensor in stacked for size in tensor.shape):
        if size not in invariant and any(symbol.serial >= since for symbol in dims.symbols(size)):
            last = invariant[size] = _new_size()
            holds = dims.is_equal(counter.dim, 0) + dims.is_equal(last.dim, size)
            scope.guards().require(
                holds, "a stacked output changes size from {} to {}", last.dim, size
            )
    return invariant


def host(
    function: str,
    inputs: Sequence[Tensor | None],
    results: Sequence[tuple[DType, Sequence[Dim | str]]],
    **attributes: Any,
) -> list[Tensor]:
    """Call `module.function` of `engine.host` on the inputs, with attributes that JSON can hold.

    In a result's shape, a string names a size that only the call can tell.
    """
    new: Mapping[str, Symbol] = {
        size: _new_size() for _, shape in results for size in shape if isinstance(size, str)
    }
    sources = [row_major(tensor) for tensor in inputs if tensor is not None]
    shapes: list[Shape | None] = [None if tensor is None else tensor.shape for tensor in inputs]
    call = HostCall(function, sources, shapes, attributes, list(new.values()))
    return [
        call.add_result(dtype, [new[size].dim if isinstance(size, str) else size for size in shape])
        for dtype, shape in results
    ]
