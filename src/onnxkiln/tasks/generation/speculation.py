"""Speculative decoding: guesses at the next tokens, which one step of the decoder then verifies.

Guesses come from an earlier place in the text that ends as the text does now (prompt lookup), or
from a draft model. They change only the speed. So a guess is made only if it is right often enough
to pay for its row in the step, judging by how this call's earlier guesses did.
"""

import time
from collections.abc import Callable, Iterable, Sequence

from onnxkiln.tasks.generation.pace import Pace
from onnxkiln.tasks.generation.sequence import Generation

MOST_GUESSES = 14

# Continues a generation by at most this many tokens.
Draft = Callable[[Generation, int], list[int]]

# After a match of this many tokens, the chance that the next one matches too, before any is seen.
_PRIOR_CHANCES = {16: 0.92, 8: 0.8, 4: 0.55, 3: 0.35, 2: 0.25}
_DRAFT_PRIOR_CHANCE = 0.75
_LEARNING_RATE = 0.12
_LEAST_SPEEDUP = 1.08  # A smaller one may be an error of the estimates.
_FIRST_REST = 16  # A draft that does not pay is tried again after this many steps, then twice that.
_CHARACTERS = 0x110000


def best_count(chances: Iterable[float], cost: float) -> tuple[int, float]:
    """How many guesses give the most tokens for their time, and the speedup to expect.

    `chances` are those of each guess if the ones before it are right. A guess costs `cost` steps.
    """
    best, all_right, tokens = (0, _LEAST_SPEEDUP), 1.0, 1.0
    for count, chance in enumerate(chances, 1):
        all_right *= chance
        if all_right < cost:
            break
        tokens += all_right
        if (speedup := tokens / (1 + count * cost)) > best[1]:
            best = count, speedup
    return best


def _hits(guesses: Sequence[int], tokens: Sequence[int]) -> Iterable[bool]:
    """Whether each guess was right, up to the first that was not."""
    for guess, token in zip(guesses, tokens, strict=False):
        yield guess == token
        if guess != token:
            return


class PromptLookup:
    """It learns from the guesses that it could have made too, so learning costs no time."""

    def __init__(self) -> None:
        self._text = ""  # A character for each token, since `rfind` is a fast search.
        self._chances = dict(_PRIOR_CHANCES)
        self._last: tuple[int, int, Sequence[int]] = (0, 0, ())  # Position, match and guesses.

    def guess(self, tokens: Sequence[int], most: int) -> tuple[list[int], Iterable[float]]:
        position, matched, guesses = self._last
        for number, is_hit in enumerate(_hits(guesses, tokens[position:])):
            key = _rounded_down(matched + number)
            self._chances[key] += _LEARNING_RATE * (is_hit - self._chances[key])
        self._text += "".join(chr(token % _CHARACTERS) for token in tokens[len(self._text) :])
        text, matched, start = self._text, 0, 0
        for length in reversed(_PRIOR_CHANCES):
            if (found := text.rfind(text[-length:], 0, len(text) - 1)) < 0:
                break
            matched, start = length, found + length
        # A match near the end is a repeating pattern, which the guesses go on with.
        period = len(tokens) - start
        guesses = [tokens[start + n % period] for n in range(most if matched else 0)]
        self._last = len(tokens), matched, guesses
        return guesses, (self._chances[_rounded_down(matched + n)] for n in range(len(guesses)))


def _rounded_down(matched: int) -> int:
    return next(length for length in _PRIOR_CHANCES if length <= matched)


class Guesser:
    """The guesses for one generation."""

    def __init__(self, generation: Generation, draft: Draft | None) -> None:
        self._generation, self._draft, self._lookup = generation, draft, PromptLookup()
        self._drafted: tuple[int, Sequence[int]] = (0, ())  # The position and the guesses.
        self._draft_chance = _DRAFT_PRIOR_CHANCE
        self._draft_cost = 0.0  # Of one token, in steps of the decoder.
        self._rest, self._rested = _FIRST_REST, 0

    def guess(self, most: int, calls: int, pace: Pace) -> list[int]:
        """At most `most` tokens, for a step that `calls` calls share."""
        generation, most = self._generation, min(most, MOST_GUESSES)
        del generation.tokens[generation.progress.known :]
        guesses, chances = self._lookup.guess(generation.tokens, most)
        count, speedup = best_count(chances, pace.row_cost(calls))
        # The others in a batch would have to wait for the draft.
        if self._draft and most and calls == 1 and pace.step_seconds:
            return self._from_draft(self._draft, most, speedup, pace) or guesses[:count]
        return guesses[:count]

    def _from_draft(self, draft: Draft, most: int, to_beat: float, pace: Pace) -> list[int]:
        tokens, (position, earlier) = self._generation.tokens, self._drafted
        for is_hit in _hits(earlier, tokens[position:]):
            self._draft_chance += _LEARNING_RATE / 2 * (is_hit - self._draft_chance)
        self._drafted = (0, ())
        chances = [self._draft_chance] * most
        count, speedup = best_count(chances, pace.row_cost(1) + self._draft_cost)
        if not count:
            self._rested += 1
            if self._rested < self._rest:
                return []
            count, self._rest, self._rested = min(most, 2), 2 * self._rest, 0
            self._draft_cost /= 2  # It may have been timed at a bad moment.
        elif speedup <= to_beat:
            return []
        start = time.perf_counter()
        guesses = draft(self._generation, count)
        if earlier:  # Otherwise the draft first had to catch up with the text.
            cost = (time.perf_counter() - start) / count / pace.step_seconds
            self._draft_cost += (cost - self._draft_cost) / 2
        self._drafted = len(tokens), guesses
        return guesses
