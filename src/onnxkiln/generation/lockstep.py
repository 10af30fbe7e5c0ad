"""Sequences that are generated at the same time take their steps as one batch.

There is no thread of our own. A caller that wants a token and finds none takes the next step for
everyone. A sequence's arithmetic and its chunks are its own, so its tokens are too.
"""

import collections
import os
import threading
from collections.abc import Collection, Generator, Mapping
from dataclasses import dataclass, field

from onnxkiln.base.errors import KilnError
from onnxkiln.base.runner import Request, Watch
from onnxkiln.base.specs import Array
from onnxkiln.generation.decoder import Decoder
from onnxkiln.generation.sampling import Sampler
from onnxkiln.runtime.stream import Step, Stream, reserve, step_together

# A sequence stays in the batch until this many of its tokens wait for their caller.
_MOST_AHEAD = 8
# Room is made at once for the prompt and this many new tokens, and doubles from there.
_RESERVED_TOKENS = 256
_WATCH_SECONDS = 0.01


@dataclass(eq=False)
class Generation:
    """One call's tokens, from the prompt on."""

    tokens: list[int]
    longest: int
    sampler: Sampler
    stop: Collection[int]
    forced: Mapping[int, int]  # Tokens that are not chosen, by their position.
    watch: Watch | None
    constants: Mapping[str, Array] = field(default_factory=dict)
    fed: int = 0  # How many of the tokens the decoder has seen.
    ready: collections.deque[int] = field(default_factory=collections.deque)
    finished: bool = False
    error: KilnError | None = None

    def accept(self, logits: Array, fed: int) -> None:
        self.fed = fed
        if fed < len(self.tokens):
            return
        token = self.forced.get(fed)
        if token is None:
            token = self.sampler.choose(logits.reshape(-1, logits.shape[-1])[-1])
        if token not in self.stop:
            self.tokens.append(token)
            self.ready.append(token)
        self.finished = token in self.stop or len(self.tokens) >= self.longest


class Lockstep:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._changed = threading.Condition()
        self._streams: dict[Generation, Stream] = {}
        self._stepping: Collection[Generation] = ()
        self._spare: Stream | None = None  # Its memory saves the next prompt some page faults.

    def close(self) -> None:
        self._spare = None

    def tokens(
        self, generation: Generation, state: Mapping[str, Array]
    ) -> Generator[int, None, None]:
        """Join the batch from a first state, and leave it when the iterator ends or is closed."""
        if self._process != os.getpid():  # The threads that took steps were not forked.
            self._start_afresh()
        with self._changed:
            spare, self._spare = self._spare, None
        stream = spare or self._decoder.session.stream(self._decoder.pairs)
        stream.reset(state)
        reserve(stream, min(generation.longest, len(generation.tokens) + _RESERVED_TOKENS))
        try:
            with self._changed:
                self._streams[generation] = stream
            while (token := self._next(generation)) is not None:
                yield token
        finally:
            with self._changed:
                self._streams.pop(generation, None)
                if generation not in self._stepping:
                    self._spare = stream

    def _next(self, wanted: Generation) -> int | None:
        while True:
            if wanted.watch:
                wanted.watch(0.0)
            with self._changed:
                if wanted.ready:
                    return wanted.ready.popleft()
                if wanted.error:
                    raise wanted.error
                if wanted.finished:
                    return None
                if self._stepping:
                    self._changed.wait(_WATCH_SECONDS if wanted.watch else None)
                    continue
                self._stepping = batch = {
                    generation: stream
                    for generation, stream in self._streams.copy().items()
                    if not generation.finished and len(generation.ready) < _MOST_AHEAD
                }
            try:
                self._step(batch)
            finally:
                with self._changed:
                    self._stepping = ()
                    self._changed.notify_all()

    def _step(self, batch: Mapping[Generation, Stream]) -> None:
        decoder, steps, ends = self._decoder, [], []
        for generation, stream in batch.items():
            span = decoder.span(len(generation.tokens), generation.fed)
            inputs = decoder.inputs(generation.tokens[span.start : span.stop], span.start)
            inputs.update(generation.constants)
            steps.append(Step(stream, Request(inputs, [decoder.logits], watch=generation.watch), 1))
            ends.append(span.stop)
        answers = step_together(steps)
        with self._changed:
            for generation, answer, end in zip(batch, answers, ends, strict=True):
                try:
                    if isinstance(answer, KilnError):
                        raise answer
                    generation.accept(answer[decoder.logits], end)
                except KilnError as error:
                    generation.error, generation.finished = error, True
