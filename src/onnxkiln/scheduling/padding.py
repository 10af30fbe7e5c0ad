"""Splits a padded batch into rows, each at its own length, and joins the rows' answers.

Preparing has proved that this gives the same answers for a row whose mask is ones and then zeros.
Any other row keeps its whole length. So do all rows if an input exceeds the limits of the proof.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from onnxkiln.base.errors import Cancelled, KilnError
from onnxkiln.base.padding import Padding, zero_hidden
from onnxkiln.base.report import StepTime
from onnxkiln.base.runner import Request, Runner, Watch
from onnxkiln.base.specs import Array
from onnxkiln.scheduling.scheduler import Budget, Pieces, Scheduler

_ROWS_AT_ONCE = 32  # Each row of a batch needs an arena of its own.

Answer = dict[str, Array]
_Row = tuple[int, Request]  # The number of the request that a row belongs to, and the row.


class RowSplitter:
    """Runs a padded batch as its rows. With `zeroes`, padding-dependent outputs allow that too."""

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
        shows_padding = not set(wanted).isdisjoint(padding.padding_dependent_outputs)
        if request.state or (shows_padding and not self._zeroes):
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
        scheduler = Scheduler[Pieces[_Row], _Row](Budget(max(_ROWS_AT_ONCE, len(requests))))
        for number, (request, each) in enumerate(zip(requests, lengths, strict=True)):
            rows = [request] if each is None else self._rows(request, each)
            scheduler.put(Pieces((number, row) for row in rows))
        scheduler.admit()
        done: list[list[Answer | KilnError]] = [[] for _ in requests]
        while batch := scheduler.next_batch():
            results = self._runner.run_many([row for _, row in batch], threads)
            for (number, _), result in zip(batch, results, strict=True):
                done[number].append(result)
        answers = []
        for request, each, found in zip(requests, lengths, done, strict=True):
            answer = found[0] if each is None else self._joined(request, found, threads)
            answers.append(self._zeroed(answer, request) if isinstance(answer, dict) else answer)
        return answers

    def _joined(
        self, request: Request, rows: Sequence[Answer | KilnError], threads: int
    ) -> Answer | KilnError:
        """Join the rows' answers. If a row failed, run the whole batch, which gives the error."""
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
        """Clear the hidden positions of the rows that ran at their whole length."""
        if self._zeroes:
            zero_hidden(answer, request.inputs[self._padding.mask], self._padding)
        return answer


def _is_within(array: Array, low: float, high: float) -> bool:
    """False if the array holds a NaN."""
    return array.size == 0 or (low <= array.min().item() and array.max().item() <= high)


def _shared_by_rows(watch: Watch, count: int) -> Callable[[int], Watch]:
    """A watch for each row, which reports the progress of all rows together."""
    shares = [0.0] * count

    def report(row: int, share: float) -> None:
        shares[row] = share
        watch(sum(shares) / count)

    return lambda row: functools.partial(report, row)
