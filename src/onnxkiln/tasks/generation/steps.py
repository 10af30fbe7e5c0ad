"""Continuous batching: the generations that run at the same time take their steps together.

Each generation is a job of the scheduler, and the callers run the batches. A generation's
arithmetic is its own, so its tokens do not depend on the others.

A caller may vanish in the middle of a step, by Ctrl-C or because another thread forks. So a step
counts only once a single assignment has recorded it. Otherwise it is undone and taken again.
"""

import collections
import os
import sys
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxkiln.base.errors import KilnError
from onnxkiln.base.runner import Request, Watch
from onnxkiln.base.specs import Array
from onnxkiln.runtime.state import State
from onnxkiln.runtime.stream import Step, Stream, checkpoint, reserve, restore, step_together
from onnxkiln.scheduling.callers import Caller, SharedTurn
from onnxkiln.scheduling.scheduler import Budget, Job, Scheduler
from onnxkiln.tasks.generation.decoder import Decoder
from onnxkiln.tasks.generation.processors import LogitsProcessor
from onnxkiln.tasks.generation.sampling import Sampler

# A sequence stays in the batch until this many of its tokens wait for their caller.
_MOST_AHEAD = 8
# Room is made at once for the prompt and this many new tokens, and doubles from there.
_RESERVED_TOKENS = 256
_WATCH_SECONDS = 0.01


class Progress(NamedTuple):
    known: int  # How many tokens the text has, with its prompt.
    fed: int = 0  # How many of them the decoder has seen.
    finished: bool = False
    error: KilnError | None = None


@dataclass(eq=False)
class Generation:
    """One call's tokens, from the prompt to the one that stops it."""

    tokens: list[int]
    longest: int
    processors: Sequence[LogitsProcessor]
    sampler: Sampler
    stop: Collection[int]
    watch: Watch | None
    constants: Mapping[str, Array] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.progress = Progress(self.prompt_length)

    def accept(self, logits: Array, fed: int) -> None:
        known = self.progress.known
        if fed < known:
            self.progress = Progress(known, fed)
            return
        del self.tokens[known:]  # An interrupted step may have left one.
        last = logits.reshape(-1, logits.shape[-1])[-1]
        if self.processors:
            last = last.astype(np.float32)
            for processor in self.processors:
                processor(self.tokens, last)
        self.sampler.drawn = known - self.prompt_length
        self.tokens.append(token := self.sampler.choose(last))
        self.progress = Progress(known + 1, fed, token in self.stop or known + 1 >= self.longest)


class _Member(Job["_Member"]):
    """A generation's place in the batch."""

    is_sequential = True

    def __init__(self, generation: Generation, stream: Stream, state: Mapping[str, Array]) -> None:
        self.generation, self.stream = generation, stream
        # The state before any token. One from a decoder of prompts already holds the prompt.
        self.blank_state = {} if generation.progress.fed else state
        self.taken = generation.prompt_length  # The tokens before this have reached the caller.
        self.caller, self.has_left = Caller(), False
        self.before_step: tuple[Progress, State] | None = None

    @property
    def backlog(self) -> int:
        progress = self.generation.progress
        has_room = progress.known - self.taken < _MOST_AHEAD
        return has_room and not progress.finished and self.caller.process == os.getpid()

    def take(self, room: int) -> tuple["_Member", int]:
        return self, 1

    def restart(self, state: Mapping[str, Array]) -> None:
        generation = self.generation
        self.stream.reset(state)
        reserve(self.stream, min(generation.longest, len(generation.tokens) + _RESERVED_TOKENS))

    def begin_step(self) -> None:
        """Undo a step that was begun and never recorded, and prepare to undo the next."""
        progress = self.generation.progress
        if self.before_step and self.before_step[0] is progress:
            restore(self.stream, self.before_step[1])
        self.before_step = progress, checkpoint(self.stream)


class Steps:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._scheduler = scheduler = Scheduler[_Member, _Member](Budget(sys.maxsize))
        self._turn = SharedTurn(lambda: (member.caller for member in scheduler.jobs))
        # The memory of a finished stream saves the next prompt some page faults.
        self._spare = collections.deque[Stream](maxlen=1)

    def close(self) -> None:
        self._spare.clear()

    def tokens(
        self, generation: Generation, state: Mapping[str, Array]
    ) -> Generator[int, None, None]:
        """Join the batch from a first state, and leave it when the iterator ends or is closed."""
        try:
            stream = self._spare.pop()
        except IndexError:
            stream = self._decoder.session.stream(self._decoder.pairs)
        member = _Member(generation, stream, state)
        member.restart(state)
        try:
            try:
                self._scheduler.put(member)
                while (token := self._next(member)) is not None:
                    yield token
            finally:
                self._leave(member)
        except KeyboardInterrupt:  # It may have come while the member was leaving.
            self._leave(member)
            raise

    def _leave(self, member: _Member) -> None:
        member.has_left = True
        self._turn.run(member.caller, self._remove_those_who_left)

    def _next(self, member: _Member) -> int | None:
        generation = member.generation
        while True:
            if generation.watch:
                generation.watch(0.0)
            progress, member.caller.process = generation.progress, os.getpid()
            if member.taken < progress.known:
                member.taken += 1
                return generation.tokens[member.taken - 1]
            if progress.error:
                raise progress.error
            if progress.finished:
                return None
            if not self._turn.run(member.caller, self._step):
                member.caller.sleep(_WATCH_SECONDS if generation.watch else None)

    def _remove_those_who_left(self) -> None:
        for member in self._scheduler.jobs:
            if member.has_left:
                self._scheduler.remove(member)
                self._spare.append(member.stream)

    def _step(self) -> None:
        self._remove_those_who_left()
        self._scheduler.admit()
        decoder, batch, steps, ends = self._decoder, self._scheduler.next_batch(), [], []
        if not batch:
            return
        for member in batch:
            member.begin_step()
            generation = member.generation
            span = decoder.span(generation.progress.known, generation.progress.fed)
            if span.start < generation.progress.fed and decoder.pairs:
                member.restart(member.blank_state)  # The model's past must be computed again.
            inputs = decoder.inputs(generation.tokens[span.start : span.stop], span.start)
            inputs.update(generation.constants)
            request = Request(inputs, [decoder.logits], watch=generation.watch)
            steps.append(Step(member.stream, request, 1))
            ends.append(span.stop)
        for member, answer, end in zip(batch, step_together(steps), ends, strict=True):
            generation = member.generation
            try:
                if isinstance(answer, KilnError):
                    raise answer
                generation.accept(answer[decoder.logits], end)
            except KilnError as error:
                generation.progress = generation.progress._replace(finished=True, error=error)
            member.before_step = None
