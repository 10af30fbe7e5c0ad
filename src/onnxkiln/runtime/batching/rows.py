"""Cuts requests by rows, stacks the cuts, and hands each its own rows of the answer.

All of this is right only for a model whose rows, along the first axis, are independent.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array, DType, TensorSpec
from onnxkiln.runtime.batching.jobs import Answer, Cut, Piece

_LEAST_CUT_BYTES = 64 << 10  # Smaller cuts would spend their time on being handed around.
_MOST_STAGING_BYTES = 256 << 20
_ALIGNMENT = 64


class Staging:
    """One buffer of the ring. It grows to fit the batches that it sees, up to a bound."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)
        self._used = 0

    def reset(self) -> None:
        wanted = min(self._used, _MOST_STAGING_BYTES)
        if wanted > len(self._bytes):
            self._bytes = np.empty(wanted, np.uint8)
        self._used = 0

    def array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        size = math.prod(shape) * dtype.itemsize
        start = self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        if dtype.hasobject or self._used > len(self._bytes):
            return np.empty(shape, dtype)
        return self._bytes[start : start + size].view(dtype).reshape(shape)


class Rows:
    """Which inputs of a model have rows. The others must be equal in cuts that are stacked."""

    def __init__(self, specs: Sequence[TensorSpec], max_batch: int, *, lockstep: bool) -> None:
        firsts = {spec.name: spec.shape[0] for spec in specs if spec.shape and not spec.optional}
        sizes = [first for first in firsts.values() if isinstance(first, int)]
        # The number of rows that the model insists on, if it does.
        self.fixed = sizes[0] if sizes and len(sizes) == len(firsts) else None
        self.names = {
            name
            for name, first in firsts.items()
            if (first == self.fixed if self.fixed else not isinstance(first, int))
        } | {spec.name for spec in specs if spec.shape is None and not spec.dtype.hasobject}
        self._max_batch = max_batch
        self._stacks = bool(self.fixed) or not lockstep

    def loosened(self, spec: TensorSpec) -> TensorSpec:
        """What a request may give for this input: any number of rows."""
        if not (self.fixed and spec.shape and spec.name in self.names):
            return spec
        return dataclasses.replace(spec, shape=("the number of rows", *spec.shape[1:]))

    def cut(self, inputs: Mapping[str, Array], *, split: bool) -> list[Cut]:
        """Without `split`, a request is cut only if it exceeds a fixed batch size."""
        counts = {inputs[name].shape[:1] for name in self.names if name in inputs}
        rows = sum(counts.pop()) if len(counts) == 1 else 0
        if not rows:
            return [Cut(inputs)]
        kind = self._kind(inputs) if self._stacks else None
        step = self.fixed or (self._cut_rows(inputs, rows) if split else rows)
        if rows <= step:
            return [Cut(inputs, rows, kind)]
        return [
            Cut(
                {
                    name: array[start : start + step] if name in self.names else array
                    for name, array in inputs.items()
                },
                min(step, rows - start),
                kind,
                large=not self.fixed,
            )
            for start in range(0, rows, step)
        ]

    def group(self, batch: Sequence[Piece]) -> list[list[Piece]]:
        """The pieces that can share a run, in the order of their oldest."""
        groups: list[list[Piece]] = []
        open_groups: dict[Hashable, tuple[list[Piece], int]] = {}
        for piece in batch:
            cut = piece.cut
            group, rows = open_groups.get(cut.kind, ([], 0))
            if not group or cut.kind is None or rows + cut.rows > (self.fixed or math.inf):
                group, rows = [], 0
                groups.append(group)
            group.append(piece)
            open_groups[cut.kind] = (group, rows + cut.rows)
        return groups

    def is_whole(self, group: Sequence[Piece]) -> bool:
        """Whether a group is one request just as it came."""
        return len(group) == 1 and group[0].job.piece_count == 1 and not self._filler(group)

    def stack(self, group: Sequence[Piece], staging: Staging) -> Mapping[str, Array]:
        first, filler = group[0].cut.inputs, self._filler(group)
        if len(group) == 1 and not filler:
            return first
        rows = sum(piece.cut.rows for piece in group)
        stacked = dict(first)
        for name in self.names & first.keys():
            array = staging.array((rows + filler, *first[name].shape[1:]), first[name].dtype)
            np.concatenate([piece.cut.inputs[name] for piece in group], out=array[:rows])
            array[rows:] = array[:1]  # A real row, since zeros may not be a valid input.
            stacked[name] = array
        return stacked

    def unstack(self, group: Sequence[Piece], answer: Answer) -> list[Answer]:
        """Copies, so that no caller can see, or keep alive, the rows of another."""
        total = sum(piece.cut.rows for piece in group) + self._filler(group)
        for name, array in answer.items():
            if not isinstance(array, np.ndarray) or array.shape[:1] != (total,):
                raise InputError(
                    f'output "{name}" does not have one row for each row of the inputs, so the '
                    "request cannot be split or filled up. Pass independent_rows=False"
                )
        answers, start = [], 0
        for piece in group:
            stop = start + piece.cut.rows
            answers.append({name: array[start:stop].copy() for name, array in answer.items()})
            start = stop
        return answers

    def _filler(self, group: Sequence[Piece]) -> int:
        rows = sum(piece.cut.rows for piece in group)
        return self.fixed - rows if self.fixed and rows else 0

    def _cut_rows(self, inputs: Mapping[str, Array], rows: int) -> int:
        if rows <= self._max_batch:
            return rows
        size = sum(inputs[name].nbytes for name in self.names & inputs.keys())
        return max(self._max_batch, rows * _LEAST_CUT_BYTES // max(size, 1))

    def _kind(self, inputs: Mapping[str, Array]) -> Hashable:
        kind: list[Hashable] = []
        for name, array in inputs.items():
            if name in self.names:
                kind.append((name, array.shape[1:]))
            elif isinstance(array, np.ndarray) and not array.dtype.hasobject:
                kind.append((name, array.shape, array.tobytes()))
            else:
                return None
        return frozenset(kind)
