"""One call's text as it grows, and how its next tokens are chosen from logits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from onnxkiln.base.runner import Watch
from onnxkiln.base.specs import Array
from onnxkiln.tasks.generation.processors import LogitsProcessor
from onnxkiln.tasks.generation.sampling import Logprobs, Sampler, logprobs_of


class Progress(NamedTuple):
    known: int  # How many tokens the text has, with its prompt.
    fed: int = 0  # How many of them the decoder's state holds.
    finished: bool = False
    error: Exception | None = None


@dataclass(eq=False)
class Generation:
    """Only assigning `progress` records a step, so one that is interrupted can be redone."""

    tokens: list[int]
    longest: int  # The most tokens that the text may have, with its prompt.
    processors: Sequence[LogitsProcessor]
    sampler: Sampler
    stop: Collection[int]
    watch: Watch | None
    top_logprobs: int | None = None  # How many to record for each token. None records nothing.
    first_draw: int = 0  # The number of the sampler's draw for the first new token.
    cache_salt: str | None = None  # It shares prefixes only with calls that have the same.
    constants: Mapping[str, Array] = field(default_factory=dict)  # Inputs of every step.

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.progress = Progress(self.prompt_length)
        self.cached_tokens = 0  # Those of the prompt that another call had read.
        self.logprobs: dict[int, Logprobs] = {}  # By position in the text.

    def accept(self, logits: Array, fed: int, guesses: Sequence[int] = ()) -> None:
        """Record a step that read up to `fed` tokens, and then the guesses.

        Each token is chosen just as it would be without guesses. A right guess only means that
        the logits for the token after it are at hand too.
        """
        known = self.progress.known
        if fed < known:
            self.progress = Progress(known, fed)
            return
        del self.tokens[known:]  # An interrupted step may have left some.
        rows = logits.reshape(-1, logits.shape[-1])[-1 - len(guesses) :]
        for row, guess in zip(rows, [*guesses, None], strict=True):
            self.tokens.append(token := self._choose(row))
            finished = token in self.stop or len(self.tokens) >= self.longest
            if finished or token != guess:
                break
        self.progress = Progress(len(self.tokens), len(self.tokens) - 1, finished)

    def _choose(self, logits: Array) -> int:
        scores = logits.astype(np.float32, copy=bool(self.processors))
        for processor in self.processors:
            processor(self.tokens, scores)
        self.sampler.drawn = self.first_draw + len(self.tokens) - self.prompt_length
        token = self.sampler.choose(scores)
        if self.top_logprobs is not None:
            self.logprobs[len(self.tokens)] = logprobs_of(logits, token, self.top_logprobs)
        return token
