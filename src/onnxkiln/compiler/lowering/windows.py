"""Finds the sliding windows of a stream's step, whether an operator or a mask spells them.

A cache has a window if only attention reads it, and the mask of that attention hides all but the
latest keys. The size comes from working the mask out for a few steps of a long text. That proves
nothing about other steps, so `select/masks.py` guards each one that leaves keys out.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxkiln.base import decoder
from onnxkiln.base.decoder import InputRole, step_input
from onnxkiln.base.errors import ModelError
from onnxkiln.base.options import SLIDING_WINDOW
from onnxkiln.base.report import Rewrite
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.compiler.kernels.decoding import CHUNK
from onnxkiln.compiler.lowering.model import Lowered
from onnxkiln.compiler.schedule.fusion import blocks_of
from onnxkiln.compiler.select.masks import Mask, mask_of
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.cache import Past, WindowRows, cache_behind
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.evaluate import Grid, value
from onnxkiln.compiler.tensor.expr import Expr, Op
from onnxkiln.compiler.tensor.operations import Attention, Operation
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Atom, Dim, Symbol

_LONGEST_WINDOW = 1 << 17
_MOST_TERMS = 1 << 24  # Of a mask, or of a reduction within one.
_FOLDS: Mapping[Op, Callable[..., Any]] = {
    Op.ADD: np.sum,
    Op.MUL: np.prod,
    Op.MIN: np.min,
    Op.MAX: np.max,
}


def room_for(size: int) -> int:
    """`SlidingWindow.room`. The more rows it has to spare, the more seldom a cache must slide."""
    return size + CHUNK + max(decoder.CHUNK, size // 8)


def rows_of_window(size: int, length: Dim, origin: Dim) -> WindowRows:
    """A step starts at a whole chunk of keys, so its sums keep the order of a full cache."""
    start = dims.maximum(length - size, 0) // CHUNK * CHUNK
    guards().ordered(origin, start, "the cache starts at position {}, but the window at {}")
    return WindowRows(origin, start)


class WindowSearch:
    """`step` is lowered without windows. `growth` is as in `InPlace`."""

    def __init__(
        self, step: Lowered, growth: tuple[str, int], roles: Mapping[str, InputRole]
    ) -> None:
        self._step, self._growth, self._roles = step, growth, roles
        self._window = functools.cache(self._window_of)
        self.declined: list[Rewrite] = []

    def sizes(self, pasts: Mapping[str, Past]) -> dict[str, int]:
        """The size of the window, for each of these caches that has one."""
        written = {name: x.present.source for name, x in pasts.items() if x.present is not None}
        waiting = [*self._step.outputs, *self._step.scope.definitions]
        waiting += [source for cache in written.values() for source in cache.sources]
        read, windows = set(waiting), dict[Tensor, int]()
        with self._step.scope.entered():
            while waiting:
                tensor = waiting.pop()
                sources = [*_reads(tensor)]
                if isinstance(tensor, Attention):
                    for operand, cache, size in self._windows_of(tensor):
                        sources.remove(operand)
                        windows[cache] = max(size, windows.get(cache, 0))
                waiting += set(sources) - read
                read.update(sources)
        return {
            name: windows[cache]
            for name, cache in written.items()
            if cache in windows and read.isdisjoint([cache, pasts[name].buffer])
        }

    def _windows_of(self, attention: Attention) -> Iterator[tuple[Tensor, Tensor, int]]:
        """Its keys and its values, each with its cache, if it reads them through a window."""
        operands = attention.sources[1:]
        caches = [cache.source for x in operands if (cache := cache_behind(x)) is not None]
        if len(caches) < len(operands):
            return
        mask = mask_of(attention.score, attention.loops, attention.shape[:-2])
        if size := self._window(mask):
            yield from zip(operands, caches, [size, size], strict=True)
        elif self._window(mask._replace(hidden=mask.lowered)):
            reason = "its mask is too weak to hide the earlier keys whatever their scores"
            self.declined.append(Rewrite(SLIDING_WINDOW, (attention.origin.name,), reason))

    def _window_of(self, mask: Mask) -> int | None:
        """A mask that shows more keys at some positions than at others has no window."""
        try:
            size = self._keys_seen(mask, _LONGEST_WINDOW, 1).max()
            if not 0 < size <= _LONGEST_WINDOW:
                return None
            others = (self._keys_seen(mask, past, 3) for past in (size + 5, 2 * size + CHUNK + 1))
            return int(size) if all(np.all(seen.max(0) == size) for seen in others) else None
        except (_Unknown, ModelError):
            return None

    def _keys_seen(self, mask: Mask, past: int, new: int) -> Array:
        """`[head, query]`: how far back each query sees, counting its own key."""
        sizes, inputs = self._text(int(past), new)
        shape = [_Sample(sizes, {}).index(expr.extent(loop)) for loop in mask.loops]
        if min(shape) < 1:  # The model cannot take such a step, as when a table of positions ends.
            raise _Unknown
        loops = dict(zip(mask.loops, np.indices(shape, sparse=True), strict=True))
        varying = mask.hidden.symbols.union(mask.loops[-2:]).intersection(loops)
        if math.prod(loops[loop].size for loop in varying) > _MOST_TERMS:
            raise _Unknown
        sample = _Sample(sizes | loops, inputs)
        hidden, own = sample.value(mask.hidden), sample.index(mask.own_key)
        first = np.broadcast_arrays(hidden, own, loops[mask.loops[-1]])[0].argmin(-1)
        seen: Array = (own[..., 0] + 1 - first).reshape(-1, shape[-2])
        return seen

    def _text(self, past: int, new: int) -> tuple[dict[Any, Any], dict[Tensor, Array]]:
        """The free sizes, and the inputs that have a role, in a step of one sequence."""
        step_sizes, *inputs = self._step.inputs
        (count,) = (x.shape[self._growth[1]] for x in inputs if x.name == self._growth[0])
        new = count if isinstance(count, int) else new
        known = [*zip(step_sizes.shape, (past, new), strict=False), (count, new)]
        arrays: dict[Tensor, Array] = {}
        for x in inputs:
            if (role := self._roles.get(x.name)) and x.rank in role.ranks:
                shape = tuple(size if isinstance(size, int) else None for size in x.shape)
                tokens = np.zeros((1, new), np.int64)
                arrays[x] = step_input(TensorSpec(x.name, x.dtype, shape), role, tokens, past)
                known += zip(x.shape, arrays[x].shape, strict=False)
        free = dims.symbols(*(size for x in inputs for size in x.shape))
        return dict.fromkeys(free, 1) | {dims.as_atom(dim): n for dim, n in known}, arrays


def _reads(tensor: Tensor) -> Iterator[Tensor]:
    yield from tensor.sources
    if isinstance(tensor, Attention):
        yield from (node.tensor for node in tensor.score.walk() if isinstance(node, expr.Read))
        yield from () if tensor.sinks is None else [tensor.sinks]
    for block in blocks_of(tensor) if isinstance(tensor, Operation) else ():
        yield from (*block.results, *block.scope.definitions)


class _Unknown(Exception):
    """A mask depends on something that only a run can tell."""


class _Sample(Grid):
    """Evaluates formulas for given sizes and inputs, at the indices asked for alone."""

    def __init__(self, symbols: Mapping[Any, Any], inputs: Mapping[Tensor, Array]) -> None:
        self._arrays, self._values = dict(inputs), dict[Expr, Array]()
        super().__init__(symbols, self._arrays)

    def value(self, node: Expr) -> Array:
        if node not in self._values:
            self._values[node] = self._evaluate(node)
        return self._values[node]

    def _evaluate(self, node: Expr) -> Array:
        if isinstance(node, expr.Fold):
            rank = max(map(np.ndim, self._loops.values()))
            turns = np.arange(self.index(expr.extent(node.index))).reshape(-1, *[1] * rank)
            outer = (np.size(self._loops.get(symbol, 1)) for symbol in node.symbols)
            if turns.size * math.prod(outer) > _MOST_TERMS:
                raise _Unknown
            body = _Sample({**self._loops, node.index: turns}, self._arrays).value(node.body)
            terms = np.broadcast_arrays(body, turns)[0]
            return np.asarray(_FOLDS[node.op](terms, 0, initial=expr.identity(node.op, node.dtype)))
        if isinstance(node, expr.Read) and node.tensor not in self._arrays:
            if node.tensor.fixed:
                self._arrays[node.tensor] = value(node.tensor)
            elif isinstance(node.tensor, Computed):
                return self.value(node.tensor.define(node.index))
            else:
                raise _Unknown
        return super().value(node)

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Symbol) and atom not in self._loops:
            raise _Unknown
        return super()._atom(atom)
