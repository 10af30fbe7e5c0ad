"""Whisper's timestamp tokens: the logits processor that orders them, and the segments they mark.

A window's text is `<|0.00|> words <|2.40|><|2.40|> words <|5.00|>`. A single timestamp at its end
means that no speech follows. Otherwise the last words were cut off by the end of the window, and
the next window starts at the last segment that was closed.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.specs import Array

STEPS_A_SECOND = 50

# All the tokens that lie this far below the best have a probability of under 1e-4 together.
_NEGLIGIBLE = 20


class Span(NamedTuple):
    """A segment of one window. Its times are in steps from the window's start."""

    start: int
    end: int
    tokens: Sequence[int]


class TimestampRules:
    """A logits processor for one window. It also sums the log-probability of what is chosen.

    Tokens below `end` are text, and those from `zero` on are timestamps. The text may start no
    later than the step `latest_start`.
    """

    def __init__(self, prompt_length: int, end: int, zero: int, latest_start: int) -> None:
        self._prompt_length, self._end, self._zero = prompt_length, end, zero
        self._latest_start = latest_start
        self._logprobs: dict[int, float] = {}  # By position, as a step may be taken again.
        self._previous: tuple[int, Array, float] | None = None

    def __call__(self, tokens: Sequence[int], logits: Array) -> None:
        if self._previous and self._previous[0] == len(tokens) - 1:
            self._logprobs[len(tokens) - 1] = self._logprob_of(tokens[-1])
        made, zero = tokens[self._prompt_length :], self._zero
        logits[self._end + 1 : zero] = -np.inf
        last_two = [token >= zero for token in made[-2:]]
        closes = last_two == [False, True]
        if not made:
            logits[:zero] = logits[zero + self._latest_start + 1 :] = -np.inf
        elif closes:
            logits[: self._end] = -np.inf
        elif last_two[-1]:
            logits[zero:] = -np.inf
        # Time never goes back, and a segment is longer than nothing.
        if latest := next((token for token in reversed(made) if token >= zero), None):
            logits[zero : latest + (not closes)] = -np.inf
        # The chance that a segment ends here is spread over many timestamps, so their sum competes.
        of_timestamps = _log_sum_exp(logits[zero:])
        if of_timestamps > logits[:zero].max():
            logits[:zero], total = -np.inf, of_timestamps
        else:
            total = _log_sum_exp(logits)
        self._previous = len(tokens), logits.copy(), total

    def mean_logprob(self, last_token: int) -> float:
        """`last_token` is the one that was chosen after the last call."""
        return (sum(self._logprobs.values()) + self._logprob_of(last_token)) / (
            len(self._logprobs) + 1
        )

    def _logprob_of(self, token: int) -> float:
        assert self._previous is not None
        _, logits, total = self._previous
        return float(logits[token]) - total


def _log_sum_exp(logits: Array) -> float:
    peak = float(logits.max(initial=-np.inf))
    if peak == -np.inf:
        return peak
    return peak + float(np.log(np.exp(logits[logits > peak - _NEGLIGIBLE] - peak).sum()))


def split(tokens: Sequence[int], zero: int, length: int) -> tuple[list[Span], int]:
    """The finished segments of a window of `length` steps, and the step at which to go on."""
    is_time = [token >= zero for token in tokens]
    cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
    is_whole = is_time[-2:] == [False, True]
    if not cuts:
        start = tokens[0] - zero if is_time[:1] == [True] else 0
        return [Span(start, tokens[-1] - zero if is_whole else length, tokens)], length
    bounds = [0, *cuts, *([len(tokens)] if is_whole else [])]
    spans = [
        Span(tokens[first] - zero, tokens[last - 1] - zero, tokens[first:last])
        for first, last in itertools.pairwise(bounds)
    ]
    return spans, length if is_whole else spans[-1].end
