"""How long steps take, and so how much prefill may share a step with calls that are decoding."""

from onnxkiln.base.decoder import CHUNK

# What one more row adds to a step, as a share of a step with one row. It is from 0.1 to 0.3, the
# more the smaller the weights are.
_ROW_COST = 0.27
# Prefill may add this many steps' time to a step. That leaves a margin to a pause of 5 steps.
_PREFILL_STEPS = 2.5
_STEPS_BETWEEN_TIMINGS = 24


def _time_of(rows: int) -> float:
    return 1 + _ROW_COST * (rows - 1)


class Pace:
    def __init__(self) -> None:
        self.step_seconds = 0.0  # Of a step with one row. It is 0 until a step has been timed.
        self._timed_calls = 0  # How many calls were in the last step that had no prefill.
        self._steps_since_timing = 0
        self._token_cost = _ROW_COST  # What a token of prefill adds to a step, likewise a share.

    def row_cost(self, calls: int) -> float:
        """What one more row costs, as a share of one call's part of a step."""
        return _ROW_COST * calls / _time_of(calls)

    def prefill_tokens(self, calls: int) -> int:
        """How many may be read in a step with this many decoding calls."""
        if not calls:
            return CHUNK
        if calls < self._timed_calls or not self._timed_calls:
            return 0  # Time a step without prefill first.
        if self._steps_since_timing >= _STEPS_BETWEEN_TIMINGS:
            return 0
        return min(max(int(_PREFILL_STEPS * _time_of(calls) / self._token_cost), 1), CHUNK)

    def begin_prompt(self) -> None:
        """Its tokens may cost more than the last prompt's, if much of it was cached."""
        self._token_cost = max(self._token_cost, _ROW_COST)

    def record(self, seconds: float, calls: int, rows: int, prefill_tokens: int) -> None:
        """Learn from a step in which `calls` calls decoded `rows` rows."""
        if calls and not prefill_tokens:
            # A step that was disturbed must not change an estimate by much.
            self.step_seconds = min(seconds / _time_of(rows), 1.25 * self.step_seconds or seconds)
            self._timed_calls, self._steps_since_timing = calls, 0
        elif calls and self.step_seconds:
            cost = (seconds / self.step_seconds - _time_of(rows)) / prefill_tokens
            self._token_cost = min(max(cost, self._token_cost / 1.5, 0.01), self._token_cost * 2)
            self._steps_since_timing += 1
