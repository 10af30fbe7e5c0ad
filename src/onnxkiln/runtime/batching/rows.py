"""Splits requests into chunks of rows, stacks the chunks, and splits the answer again.

All of this is right only for a model whose rows, along the first axis, are independent.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array, DType, TensorSpec
from onnxkiln.runtime.batching.submission import Answer, Chunk, Submission, is_maps
from onnxkiln.runtime.session import Session, executor_of

_LEAST_CHUNK_BYTES = 64 << 10  # In smaller chunks, the cost of queueing would dominate.
_MOST_STAGING_BYTES = 256 << 20
_ALIGNMENT = 64


def row_dependence(session: Session, independent_rows: bool | None) -> str | None:
    """Why the rows of a request must stay together, or None. The argument overrides the graph."""
    if independent_rows is None:
        return executor_of(session).interface.rows_dependent
    return None if independent_rows else "independent_rows is False"


def batched_inputs(specs: Sequence[TensorSpec]) -> tuple[set[str], int | None]:
    """The inputs whose first axis is the batch, and the batch size if the model fixes it."""
    firsts = {spec.name: spec.shape[0] for spec in specs if spec.shape and not spec.optional}
    sizes = [first for first in firsts.values() if isinstance(first, int)]
    fixed = sizes[0] if sizes and len(sizes) == len(firsts) else None
    return {
        name
        for name, first in firsts.items()
        if (first == fixed if fixed else not isinstance(first, int))
    } | {spec.name for spec in specs if spec.shape is None and not spec.dtype.hasobject}, fixed


class Staging:
    """A reusable buffer for stacked inputs. It grows to fit the batches, up to a bound."""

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


class RowStacker:
    """Which inputs of a model have rows. The others must be equal in chunks that are stacked."""

    def __init__(self, specs: Sequence[TensorSpec], max_batch: int, *, lockstep: bool) -> None:
        self.names, self.fixed = batched_inputs(specs)
        self._max_batch = max_batch
        self._stacks = bool(self.fixed) or not lockstep

    def with_free_batch(self, spec: TensorSpec) -> TensorSpec:
        """The input as a request may give it: with any number of rows."""
        if not (self.fixed and spec.shape and spec.name in self.names):
            return spec
        return dataclasses.replace(spec, shape=("the number of rows", *spec.shape[1:]))

    def split(self, owner: Submission, inputs: Mapping[str, Array]) -> list[Chunk]:
        counts = {inputs[name].shape[:1] for name in self.names if name in inputs}
        rows = sum(counts.pop()) if len(counts) == 1 else 0
        if not rows:
            return [Chunk(owner, inputs)]
        key = self._stack_key(inputs) if self._stacks else None
        # A memory limit is about the whole request, which splitting would get around.
        step = self.fixed or (rows if owner.memory_limit else self._chunk_rows(inputs, rows))
        if rows <= step:
            return [Chunk(owner, inputs, rows, key)]
        return [
            Chunk(
                owner,
                {
                    name: array[start : start + step] if name in self.names else array
                    for name, array in inputs.items()
                },
                min(step, rows - start),
                key,
                index=start // step,
                fills_batch=not self.fixed,
            )
            for start in range(0, rows, step)
        ]

    def group(self, batch: Sequence[Chunk]) -> list[list[Chunk]]:
        """The chunks that can share a run, in the order of their oldest."""
        groups: list[list[Chunk]] = []
        open_groups: dict[Hashable, tuple[list[Chunk], int]] = {}
        for chunk in batch:
            group, rows = open_groups.get(chunk.stack_key, ([], 0))
            if not group or chunk.stack_key is None or rows + chunk.rows > (self.fixed or math.inf):
                group, rows = [], 0
                groups.append(group)
            group.append(chunk)
            open_groups[chunk.stack_key] = (group, rows + chunk.rows)
        return groups

    def is_whole(self, group: Sequence[Chunk]) -> bool:
        """Whether a group is one request just as it came."""
        return len(group) == 1 and group[0].owner.chunk_count == 1 and not self._padding(group)

    def stack(self, group: Sequence[Chunk], staging: Staging) -> Mapping[str, Array]:
        first, padding = group[0].inputs, self._padding(group)
        if len(group) == 1 and not padding:
            return first
        rows = sum(chunk.rows for chunk in group)
        stacked = dict(first)
        for name in self.names & first.keys():
            array = staging.array((rows + padding, *first[name].shape[1:]), first[name].dtype)
            np.concatenate([chunk.inputs[name] for chunk in group], out=array[:rows])
            array[rows:] = array[:1]  # A real row, since zeros may not be a valid input.
            stacked[name] = array
        return stacked

    def unstack(self, group: Sequence[Chunk], answer: Answer) -> list[Answer]:
        """Copies, so that no caller can see, or keep alive, the rows of another."""
        total = sum(chunk.rows for chunk in group) + self._padding(group)
        for name, array in answer.items():
            if ((len(array),) if is_maps(array) else getattr(array, "shape", ())[:1]) != (total,):
                raise InputError(
                    f'output "{name}" does not have one row for each row of the inputs, so the '
                    "request cannot be split or filled up. Pass independent_rows=False"
                )
        answers, start = [], 0
        for chunk in group:
            stop = start + chunk.rows
            answers.append({name: array[start:stop].copy() for name, array in answer.items()})
            start = stop
        return answers

    def _padding(self, group: Sequence[Chunk]) -> int:
        rows = sum(chunk.rows for chunk in group)
        return self.fixed - rows if self.fixed and rows else 0

    def _chunk_rows(self, inputs: Mapping[str, Array], rows: int) -> int:
        if rows <= self._max_batch:
            return rows
        size = sum(inputs[name].nbytes for name in self.names & inputs.keys())
        return max(self._max_batch, rows * _LEAST_CHUNK_BYTES // max(size, 1))

    def _stack_key(self, inputs: Mapping[str, Array]) -> Hashable:
        key: list[Hashable] = []
        for name, array in inputs.items():
            if name in self.names:
                key.append((name, array.shape[1:]))
            elif isinstance(array, np.ndarray) and not array.dtype.hasobject:
                key.append((name, array.shape, array.tobytes()))
            else:
                return None
        return frozenset(key)
