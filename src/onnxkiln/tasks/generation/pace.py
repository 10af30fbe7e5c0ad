"""How long steps take, and so how much prefill may share a step with calls that are decoding."""

from onnxkiln.base.decoder import CHUNK

# What one more row adds to a step, as a share of a step with one row. It is the larger the smaller
# the weights are, and the slower the arithmetic is beside the memory.
_FIRST_ROW_COST, _LEAST_ROW_COST, _MOST_ROW_COST = 0.25, 0.06, 0.35
# Prefill may add this many steps' time to a step. It also evicts weights from the CPU's caches and
# so slows the steps themselves, and the pause must still stay under 5 undisturbed ones.
_PREFILL_STEPS = 1.5
_STEPS_BETWEEN_TIMINGS = 24
_ENOUGH_GUESSES = 3  # The cost of fewer is lost in the noise of a step's time.


class Pace:
    """The estimates change slowly, so that a step which was disturbed does not mislead them."""

    def __init__(self) -> None:
        self.step_seconds = 0.0  # Of a step with one row. It is 0 until a step has been timed.
        self._row_cost = _FIRST_ROW_COST
        self._token_cost = _FIRST_ROW_COST  # What a token of prefill adds, likewise as a share.
        self._timed_calls = 0  # How many calls were in the step that was timed last.
        self._steps_since_timing = 0

    def row_cost(self, calls: int) -> float:
        """What one more row costs, as a share of one call's part of a step."""
        return self._row_cost * calls / self._time_of(calls)

    def spare_seconds(self, calls: int) -> float:
        """How long other work may take between two steps of this many decoding calls."""
        return _PREFILL_STEPS * self._time_of(calls) * self.step_seconds

    def prefill_tokens(self, calls: int) -> int:
        """How many may be read in a step with this many decoding calls."""
        if not calls:
            return CHUNK
        is_timed = 0 < self._timed_calls <= calls
        if not is_timed or self._steps_since_timing >= _STEPS_BETWEEN_TIMINGS:
            return 0  # Time a step without prefill first.
        return min(max(int(_PREFILL_STEPS * self._time_of(calls) / self._token_cost), 1), CHUNK)

    def begin_prompt(self) -> None:
        """Its tokens may cost more than the last prompt's, if much of it was cached."""
        self._token_cost = max(self._token_cost, _FIRST_ROW_COST)

    def record(self, seconds: float, calls: int, guesses: int, prefill_tokens: int) -> None:
        """Learn from a step in which `calls` calls decoded a token each."""
        if calls and not (guesses or prefill_tokens):
            one_row = seconds / self._time_of(calls)
            self.step_seconds = min(one_row, 1.25 * self.step_seconds or one_row)
            self._timed_calls, self._steps_since_timing = calls, 0
        elif calls and self.step_seconds:
            extra = seconds / self.step_seconds - self._time_of(calls)
            if prefill_tokens:
                cost, last = extra / prefill_tokens, self._token_cost
                self._token_cost = min(max(cost, last / 1.5, 0.01), last * 2)
                self._steps_since_timing += 1
            elif calls == self._timed_calls == 1 and guesses >= _ENOUGH_GUESSES:
                cost = min(max(extra / guesses, _LEAST_ROW_COST), _MOST_ROW_COST)
                self._row_cost += (cost - self._row_cost) / 8

    def _time_of(self, rows: int) -> float:
        return 1 + self._row_cost * (rows - 1)
