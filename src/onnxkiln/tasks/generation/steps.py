"""Continuous batching: the generations that run at the same time take their steps together.

Each generation is a job of the scheduler, and the callers run the batches. A generation's
arithmetic is its own, so its tokens do not depend on the others.

A caller may vanish in the middle of a step, by Ctrl-C or because another thread forks. So a step
counts only once a single assignment has recorded it. Otherwise it is undone and taken again.
"""

import contextlib
import itertools
import os
import time
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.decoder import CHUNK
from onnxkiln.base.errors import KilnError
from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array
from onnxkiln.runtime.state import State
from onnxkiln.runtime.stream import (
    Step,
    Stream,
    checkpoint,
    fork_prefix,
    has_room_for,
    prefault,
    reserve,
    restore,
    step_together,
)
from onnxkiln.scheduling.callers import Caller, SharedTurn
from onnxkiln.scheduling.scheduler import Budget, Job, Scheduler
from onnxkiln.tasks.generation.decoder import Decoder
from onnxkiln.tasks.generation.pace import Pace
from onnxkiln.tasks.generation.prefix_cache import Entry, PrefixCache, common_length
from onnxkiln.tasks.generation.sequence import Generation, Progress
from onnxkiln.tasks.generation.speculation import MOST_GUESSES, Draft, Guesser

# A generation pauses when this many of its tokens wait for its caller.
_MOST_AHEAD = 8
# A KV cache starts with room for the prompt and this many new tokens, and grows by half.
_RESERVED_TOKENS = 256
# The runtime rounds a capacity up and adds headers, which never takes more than these positions.
_ROUNDING_POSITIONS = 48
# A call waits for another that is reading the same prompt, if that saves it this many tokens.
_WORTH_WAITING_FOR = 32
# How often a waiting call looks whether it was cancelled. Each look interrupts the running step.
_WATCH_SECONDS = 0.1

_arrivals = itertools.count()


class _Piece(NamedTuple):
    member: "_Member"
    span: range  # The positions to read.
    stream: Stream


class _Member(Job[_Piece]):
    """A generation's place in the batch. It has a stream only while it runs."""

    is_sequential = True

    def __init__(
        self, generation: Generation, decoder: Decoder, state: Mapping[str, Array], budget: Budget
    ) -> None:
        self.generation, self._decoder, self.arrival = generation, decoder, next(_arrivals)
        self.prompt = np.array(generation.tokens[: generation.prompt_length], np.int64)
        # A first state that comes from a decoder of prompts already holds the prompt.
        self.first_state, self.first_fed = state, generation.progress.fed
        self._given_bytes = sum(x.nbytes for x in (*state.values(), *generation.constants.values()))
        self.most_bytes = budget.memory  # A lone call must always fit.
        self.capacity = min(generation.longest, generation.progress.known + _RESERVED_TOKENS)
        self.taken = generation.prompt_length  # The tokens before this have reached the caller.
        self.caller, self.has_left = Caller(), False
        self.stream: Stream | None = None
        self.blank: Stream | None = None  # Its memory is being made ready for the call to start in.
        self.snapshots: Sequence[int] = ()
        self.guesser: Guesser | None = None
        self.has_guessed = False
        self.before_step: tuple[Progress, State] | None = None

    @property
    def unread(self) -> int:
        """How many tokens it has for the decoder. It has none while it is paused."""
        known, fed, finished, _ = self.generation.progress
        is_paused = known - self.taken >= _MOST_AHEAD or self.caller.process != os.getpid()
        return 0 if finished or is_paused or self.has_left else known - fed

    @property
    def backlog(self) -> int:
        return self.unread if self.stream else 0

    @property
    def memory(self) -> int:
        if not (self.stream or self.unread):
            return 0
        needed = self._given_bytes + self._decoder.state_bytes(self.capacity)
        return int(min(needed, self.most_bytes))

    def take(self, room: int) -> tuple[_Piece, int]:
        assert self.stream is not None
        spec, (known, fed, *_) = self._decoder.spec, self.generation.progress
        if spec.is_cut_invariant and known <= spec.longest_chunked:
            to_snapshot = (position - fed for position in self.snapshots if position > fed)
            span = spec.span(known, fed, min(room, CHUNK, *to_snapshot))
        elif spec.state:  # After a preemption, it must take the very steps that it took before.
            span = spec.span(max(self.generation.prompt_length, fed + 1), fed)
        else:
            span = spec.span(known, fed)
        return _Piece(self, span, self.stream), span.stop - fed

    @property
    def needed(self) -> int:
        """How many positions it may have within the next few steps."""
        return min(self.generation.progress.known + MOST_GUESSES, self.generation.longest)

    def grow(self) -> None:
        """Ask for the memory that those need."""
        if self.needed > self.capacity:
            self.capacity = min(self.generation.longest, max(self.capacity * 3 // 2, self.needed))

    def prefault(self, stream: Stream, deadline: float) -> bool:
        """Touch the memory that its KV caches will move to, if any. Says whether that is done.

        Left to the step that first writes there, the page faults would take many steps' time.
        """
        nbytes = self._decoder.state_bytes(self.capacity + _ROUNDING_POSITIONS)
        while not prefault(stream, self.needed, nbytes):
            if time.perf_counter() > deadline:
                return False
        return True

    def settle(self, stream: Stream) -> None:
        """Make the stream hold what `progress` says: no unrecorded step, and no wrong guess."""
        progress = self.generation.progress
        if self.before_step and self.before_step[0] is progress:
            restore(stream, self.before_step[1])
        self.before_step = None
        if self.has_guessed:
            stream.rewind(max(stream.length - progress.fed, 0))
            self.has_guessed = False

    def begin_step(self, stream: Stream, span: range) -> None:
        generation = self.generation
        self.settle(stream)
        # It is new, or its past must be computed again.
        if span.start == 0 and self._decoder.pairs:
            generation.progress = generation.progress._replace(fed=0)
            stream.reset({} if self.first_fed else self.first_state)
        reserve(stream, self.capacity)
        self.before_step = generation.progress, checkpoint(stream)

    def fail(self, error: Exception) -> None:
        if self.stream:
            self.settle(self.stream)
        self.generation.progress = self.generation.progress._replace(finished=True, error=error)


class Steps:
    """Runs one decoder's generations. The methods from `_step` on run only in a caller's turn."""

    def __init__(
        self,
        decoder: Decoder,
        budget: Budget,
        prefix_cache: int,
        speculate: bool = False,
        draft: Draft | None = None,
    ) -> None:
        self._decoder, self._draft, self._pace = decoder, draft, Pace()
        self._speculates = speculate and decoder.can_speculate
        self._cache = PrefixCache(decoder, prefix_cache)
        self._scheduler = scheduler = Scheduler[_Member, _Piece](budget)
        self._turn = SharedTurn(lambda: (member.caller for member in scheduler.jobs))

    def close(self) -> None:
        self._cache.close()

    def require_room(self) -> None:
        """Raise QueueFull if a new generation would be refused now."""
        self._scheduler.require_room()

    def continuation(self, other: Generation, count: int) -> list[int]:
        """As a draft, guess the next tokens of another decoder's generation.

        It draws the same random numbers, and so chooses the same tokens more often.
        """
        known = other.progress.known
        first_draw = known - other.prompt_length
        own = Generation(other.tokens[:known], known + count, (), other.sampler, (), other.watch)
        own.first_draw, own.cache_salt = first_draw, other.cache_salt
        with contextlib.suppress(KilnError):  # Its context or its vocabulary may be smaller.
            return list(self.tokens(own, {}))
        return []

    def tokens(
        self, generation: Generation, state: Mapping[str, Array]
    ) -> Generator[int, None, None]:
        """Join the batch from a first state, and leave it when the iterator ends or is closed."""
        member = _Member(generation, self._decoder, state, self._scheduler.budget)
        if self._cache.limit:
            # Leave room for a chat's next turns, so that they need not move the KV cache.
            roomy = generation.prompt_length * 5 // 4 + _RESERVED_TOKENS
            if self._decoder.state_bytes(roomy) <= min(self._cache.limit, member.most_bytes) / 4:
                member.capacity = max(member.capacity, roomy)
        if self._speculates:
            member.guesser = Guesser(generation, self._draft)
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
        self._turn.run(member.caller, self._release_ended)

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

    def _step(self) -> None:
        self._release_ended()
        self._admit()
        members = list(self._scheduler.admitted)
        decoding = sum(member.backlog == 1 for member in members)
        prefill = self._pace.prefill_tokens(decoding)
        may_guess = prefill > 0  # A step that is to be timed must have no guesses.
        if decoding:
            prefill = self._use_spare_time(members, decoding, prefill)
        else:
            self._start_some(members, prefill, deadline=None)
        may_guess &= not any(member.backlog > 1 for member in members)
        for member in members:
            if member.backlog > 1:  # Prefill gets the room that decoding leaves.
                self._scheduler.admitted.move_to_end(member)
        if pieces := self._scheduler.next_batch(decoding + prefill):
            self._run(pieces, may_guess)

    def _use_spare_time(self, members: Sequence[_Member], decoding: int, prefill: int) -> int:
        """Make memory ready and start calls. Returns how much of `prefill` still has time."""
        spare = self._pace.spare_seconds(decoding)
        deadline = time.perf_counter() + spare
        for member in members:
            if member.stream and member.backlog == 1:
                with contextlib.suppress(KilnError):  # If memory is short, its step will say so.
                    if not member.prefault(member.stream, deadline):
                        return 0
                if not has_room_for(member.stream, member.generation.progress.known):
                    return 0  # Its KV caches move in this step.
        self._start_some(members, prefill, deadline)
        left = (deadline - time.perf_counter()) / spare if spare else 0
        return max(round(prefill * left), min(prefill, 1))

    def _release_ended(self) -> None:
        for member in self._scheduler.jobs:
            if member.has_left:
                self._release(member)
                self._scheduler.remove(member)

    def _admit(self) -> None:
        """Fit the running calls into the budget, and admit those that wait if there is room."""
        scheduler = self._scheduler
        for member in scheduler.admitted:
            member.grow()
        scheduler.admit()
        if scheduler.has_room_for() and not scheduler.waiting:
            return
        for member in scheduler.admitted:  # A call that nobody reads must not hold up the others.
            if not member.unread:
                self._release(member)
        while not scheduler.has_room_for():
            running = [member for member in scheduler.admitted if member.memory]
            if len(running) < 2:
                break
            last = max(running, key=lambda member: (member.stream is None, member.arrival))
            self._release(last)
            scheduler.preempt(last)
        scheduler.admit()

    def _release(self, member: _Member) -> None:
        """Give its stream to the prefix cache. If the call goes on, it starts again from there."""
        member.blank = None
        if stream := member.stream:
            member.settle(stream)
            member.stream = None
            self._cache.keep(self._entry(member, stream))

    def _entry(self, member: _Member, stream: Stream) -> Entry:
        return self._cache.entry(member.generation, member.generation.progress.fed, stream)

    def _start_some(self, members: Sequence[_Member], prefill: int, deadline: float | None) -> None:
        """Start calls while the step has room. Short prompts go in order, and pass long ones."""
        for member in members:
            if member.stream is None and member.unread:
                readers = [other for other in members if other.backlog > 1]
                if sum(other.backlog for other in readers if other.backlog <= CHUNK) >= prefill:
                    return
                if not any(self._will_serve(other, member) for other in readers):
                    try:
                        self._start(member, members, deadline)
                    except KilnError as error:
                        member.fail(error)
                    if deadline and time.perf_counter() > deadline:
                        return

    def _will_serve(self, reader: _Member, member: _Member) -> bool:
        """Whether a call is about to read much of the other's prompt, which it can then copy."""
        if not self._cache.limit or reader.generation.cache_salt != member.generation.cache_salt:
            return False
        shared = common_length(reader.prompt, member.prompt)
        usable = self._decoder.spec.resume_point(len(member.prompt), shared)
        return (
            self._decoder.can_rewind
            and usable >= reader.generation.progress.fed + _WORTH_WAITING_FOR
        )

    def _start(self, member: _Member, members: Sequence[_Member], deadline: float | None) -> None:
        """With a deadline, it may take several calls until the member has a stream."""
        generation, known = member.generation, member.generation.progress.known
        running = []
        for other in members if self._cache.limit else ():
            if other.stream:
                other.settle(other.stream)
                running.append(self._entry(other, other.stream))
        resumes_anywhere = self._decoder.spec.resumes_anywhere
        text = np.array(generation.tokens[:known]) if resumes_anywhere else member.prompt
        match = self._cache.find(text, generation.cache_salt, running)
        entry, fed, may_take_over, member.snapshots = match
        if entry and may_take_over and (has_room_for(entry.stream, member.needed) or not deadline):
            stream = self._cache.take_over(entry, fed)
        else:
            stream = member.blank = member.blank or self._cache.blank()
            if deadline and not member.prefault(stream, deadline):
                return
            member.blank = None
            if entry:
                stream = self._cache.copy(entry, fed, member.capacity, stream)
        if known == generation.prompt_length:
            generation.cached_tokens = fed
        if member.first_fed:
            stream.reset(member.first_state)
        generation.progress = generation.progress._replace(fed=member.first_fed or fed)
        member.stream, member.blank = stream, None
        self._pace.begin_prompt()

    def _run(self, pieces: Sequence[_Piece], may_guess: bool) -> None:
        decoder, steps, guessed = self._decoder, [], []
        reading = [len(span) for member, span, _ in pieces if member.unread > 1]
        calls, prefill = len(pieces) - len(reading), sum(reading)
        for member, span, stream in pieces:
            generation = member.generation
            member.begin_step(stream, span)
            guessed.append(guesses := self._guesses(member, span, calls) if may_guess else [])
            tokens, rows = generation.tokens[span.start : span.stop] + guesses, 1 + len(guesses)
            inputs = {**decoder.inputs(tokens, span.start, rows), **generation.constants}
            # A shared step goes on for the others anyway, and watching it would slow them all.
            watch = generation.watch if len(pieces) == 1 or len(span) > CHUNK else None
            steps.append(Step(stream, Request(inputs, [decoder.logits], watch=watch), rows))
        start = time.perf_counter()
        for piece, guesses, answer in zip(pieces, guessed, step_together(steps), strict=True):
            try:
                self._finish_step(piece, guesses, answer)
            except Exception as error:  # It belongs to that call, not to the one that has the turn.
                piece.member.fail(error)
        self._pace.record(time.perf_counter() - start, calls, sum(map(len, guessed)), prefill)

    def _guesses(self, member: _Member, span: range, calls: int) -> list[int]:
        generation, spec, known = member.generation, self._decoder.spec, span.stop
        if member.guesser is None or len(span) > 1 or known < generation.progress.known:
            return []
        limits = (limit for limit in (*spec.length_limits, spec.longest_chunked) if limit >= known)
        end = min(generation.longest - 1, *limits) if known <= spec.longest_chunked else known
        guesses = member.guesser.guess(end - known, calls, self._pace)
        member.has_guessed = bool(guesses)
        return guesses

    def _finish_step(
        self, piece: _Piece, guesses: Sequence[int], answer: dict[str, Array] | KilnError
    ) -> None:
        member, span, stream = piece
        logits = None if isinstance(answer, KilnError) else answer[self._decoder.logits]
        rows = 0 if logits is None else logits.size // max(logits.shape[-1], 1)
        if guesses and rows <= len(guesses):
            # The model gives only its last logits, or failed on a guess. Redo the step without.
            member.guesser = None
            return
        if isinstance(answer, KilnError):
            raise answer
        member.generation.accept(answer[self._decoder.logits], span.stop, guesses)
        member.before_step = None
        self._keep_snapshots(member, stream)

    def _keep_snapshots(self, member: _Member, stream: Stream) -> None:
        """Copy the state at each position that the next step may put out of its reach."""
        decoder, generation = self._decoder, member.generation
        spec, fed = decoder.spec, generation.progress.fed
        due = [position for position in member.snapshots if decoder.is_losing(position, fed)]
        member.snapshots = member.snapshots[len(due) :]
        for position in due:
            if position == fed:
                copy = stream.fork()
            elif self._entry(member, stream).earliest <= position and (
                spec.last_limit(position) == spec.last_limit(fed) and fed <= spec.longest_chunked
            ):
                copy = fork_prefix(stream, position, position, decoder.stream())
            else:
                continue
            self._cache.keep(self._cache.entry(generation, position, copy))
