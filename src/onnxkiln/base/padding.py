"""Runs a padded batch as its rows, each at its own length.

`graph/analysis/padding.py` proves that this gives the same answers, and describes the model in a
`Padding`. The proof covers a row whose mask is ones and then zeros. Any other row keeps its whole
length, and so do all rows if an input exceeds the limits that the proof rests on.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.base.report import StepTime
from onnxkiln.base.runner import Request, Runner, Watch
from onnxkiln.base.specs import Array

SKIP_PADDING = "skip_padding"  # Its name in reports, and for `skip`.

_ROWS_AT_ONCE = 32  # Each row in lockstep needs an arena of its own.

Answer = dict[str, Array]


class Padding(NamedTuple):
    """Rows lie along the first axis of inputs and outputs, and positions along inputs' second."""

    mask: str
    with_rows: Sequence[str]  # The inputs that have rows. The others serve the whole batch.
    with_positions: Sequence[str]
    position_axes: Mapping[str, Sequence[int]]  # Of each output.
    padding_dependent_outputs: Sequence[str]  # They may be other than 0 at the padding.
    longest: int  # The proof holds up to this length.
    limits: Mapping[str, Sequence[float]]  # It holds while these inputs are within (low, high).


class PaddingRunner:
    """A runner that skips padding. With `zeroes`, it also does so for outputs that can tell."""

    def __init__(self, runner: Runner, padding: Padding, zeroes: bool) -> None:
        self._runner, self._padding, self._zeroes = runner, padding, zeroes

    def run(self, request: Request, threads: int) -> Answer:
        lengths = self._lengths(request)
        if lengths is None:
            return self._zeroed(self._runner.run(request, threads), request)
        [answer] = self._run_rows([request], [lengths], threads)
        if isinstance(answer, KilnError):
            raise answer
        return answer

    def run_many(self, requests: Sequence[Request], threads: int) -> list[Answer | KilnError]:
        return self._run_rows(requests, [self._lengths(each) for each in requests], threads)

    def profile(self, request: Request, threads: int) -> list[StepTime]:
        lengths = self._lengths(request)
        steps: list[StepTime] = []
        for part in [request] if lengths is None else self._rows(request, lengths):
            start = steps[-1].start + steps[-1].seconds if steps else 0.0
            timed = self._runner.profile(part, threads)
            steps += [dataclasses.replace(step, start=start + step.start) for step in timed]
        return steps

    def close(self) -> None:
        self._runner.close()

    def _lengths(self, request: Request) -> list[int] | None:
        """The length at which to run each row, or None if the request runs as it is."""
        padding, inputs = self._padding, request.inputs
        wanted = request.outputs or padding.position_axes
        if request.in_place or not (
            self._zeroes or set(wanted).isdisjoint(padding.padding_dependent_outputs)
        ):
            return None
        mask = inputs[padding.mask]
        count, length = mask.shape
        if mask.all() or length > padding.longest:
            return None
        sequences = [inputs[name] for name in padding.with_positions]
        if any(len(inputs[name]) != count for name in padding.with_rows) or any(
            each.shape[1] != length for each in sequences
        ):
            return None
        limits = padding.limits
        if not all(
            _is_within(each, *limits[name]) for name, each in inputs.items() if name in limits
        ):
            return None
        kept = np.count_nonzero(mask, axis=1)
        is_covered = (mask == (np.arange(length) < kept[:, None])).all(axis=1) & (kept > 0)
        return (
            np.where(is_covered, kept, length).tolist()
            if (is_covered & (kept < length)).any()
            else None
        )

    def _rows(self, request: Request, lengths: Sequence[int]) -> list[Request]:
        padding, rows = self._padding, []
        limit = request.memory_limit and request.memory_limit // min(len(lengths), _ROWS_AT_ONCE)
        watch = request.watch and _shared_by_rows(request.watch, len(lengths))
        for row, length in enumerate(lengths):
            inputs = dict(request.inputs)
            for name in padding.with_rows:
                whole = inputs[name][row : row + 1]
                inputs[name] = whole[:, :length] if name in padding.with_positions else whole
            rows.append(Request(inputs, request.outputs, None, watch and watch(row), limit))
        return rows

    def _run_rows(
        self, requests: Sequence[Request], lengths: Sequence[list[int] | None], threads: int
    ) -> list[Answer | KilnError]:
        parts = [
            [request] if each is None else self._rows(request, each)
            for request, each in zip(requests, lengths, strict=True)
        ]
        waiting = [row for rows in parts for row in rows]
        at_once = max(_ROWS_AT_ONCE, len(requests))
        done = iter(
            [
                answer
                for start in range(0, len(waiting), at_once)
                for answer in self._runner.run_many(waiting[start : start + at_once], threads)
            ]
        )
        answers = []
        for request, each, rows in zip(requests, lengths, parts, strict=True):
            found = [next(done) for _ in rows]
            answer = found[0] if each is None else self._joined(request, found, threads)
            answers.append(self._zeroed(answer, request) if isinstance(answer, dict) else answer)
        return answers

    def _joined(
        self, request: Request, rows: Sequence[Answer | KilnError], threads: int
    ) -> Answer | KilnError:
        """The rows' answers as one. If one fails, the whole batch runs and gives the error."""
        if cancelled := [row for row in rows if isinstance(row, Cancelled)]:
            return cancelled[0]
        answers = [row for row in rows if isinstance(row, dict)]
        if len(answers) < len(rows) or not (joined := self._zeroed_outputs(request, answers[0])):
            return self._runner.run_many([request], threads)[0]
        for name, whole in joined.items():
            for number, answer in enumerate(answers):
                part = answer[name]
                whole[number : number + 1][tuple(map(slice, part.shape))] = part
        return joined

    def _zeroed_outputs(self, request: Request, row: Answer) -> Answer | None:
        """Zeros for the whole batch's outputs, unless a buffer or the memory limit does not fit."""
        count, length = request.inputs[self._padding.mask].shape
        buffers, shapes, size = request.out or {}, {}, 0
        for name, part in row.items():
            axes = self._padding.position_axes[name]
            sizes = [length if axis in axes else each for axis, each in enumerate(part.shape)]
            shapes[name] = count, *sizes[1:]
            size += part.itemsize * math.prod(shapes[name])
        if size > (request.memory_limit or math.inf):
            return None
        if any(buffer.shape != shapes[name] for name, buffer in buffers.items()):
            return None
        for buffer in buffers.values():
            buffer.fill(0)
        return {
            name: buffers[name] if name in buffers else np.zeros(shapes[name], part.dtype)
            for name, part in row.items()
        }

    def _zeroed(self, answer: Answer, request: Request) -> Answer:
        """Rows that kept their whole length hold values where the mask hides positions."""
        if self._zeroes:
            zero_hidden(answer, request.inputs[self._padding.mask], self._padding)
        return answer


def zero_hidden(answer: Answer, mask: Array, padding: Padding) -> None:
    """Set the outputs to 0 at the positions that the mask hides, in place."""
    for name in padding.padding_dependent_outputs if not mask.all() else ():
        for axis in padding.position_axes[name] if name in answer else ():
            by_position = np.moveaxis(answer[name], axis, 1)
            if by_position.shape[:2] == mask.shape:
                by_position[mask == 0] = 0


def _is_within(array: Array, low: float, high: float) -> bool:
    """NaN is within nothing."""
    return array.size == 0 or (low <= array.min().item() and array.max().item() <= high)


def _shared_by_rows(watch: Watch, count: int) -> Callable[[int], Watch]:
    """A watch for each row, which reports how far all of them are."""
    shares = [0.0] * count

    def report(row: int, share: float) -> None:
        shares[row] = share
        watch(sum(shares) / count)

    return lambda row: functools.partial(report, row)
