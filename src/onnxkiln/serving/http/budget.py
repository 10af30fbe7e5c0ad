"""Bounds the bytes that requests in progress hold. Used from the event loop only."""

import asyncio
from http import HTTPStatus
from typing import Self

from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.settings import ServerSettings

_LEAST_BODY_BUDGET = 256 << 20


class Budget:
    def __init__(self, limit: int) -> None:
        self.limit = self.free = limit
        self.released = asyncio.Event()


class Budgets:
    """What all the routes of one worker share."""

    def __init__(self, settings: ServerSettings) -> None:
        self.bodies = Budget(max(4 * settings.max_body, _LEAST_BODY_BUDGET))
        self.answers = Budget(settings.max_answers)


class Lease:
    """One request's share of a budget, until the `with` block ends."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._held = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.resize(0)

    def grow(self, size: int) -> bool:
        """Take `size` more bytes, if they are free."""
        if fits := size <= self._budget.free:
            self._hold(self._held + size)
        return fits

    def try_resize(self, size: int) -> bool:
        """Hold `size` bytes if that leaves some free, so that large holders cannot starve small."""
        spare = min(size, self._budget.limit // 8)
        if fits := self._counted(size) + spare <= self._budget.free + self._held:
            self.resize(size)
        return fits

    async def wait_for_answer(self, size: int, seconds: float) -> None:
        """Hold room for an answer of `size` bytes, once there is some."""
        try:
            async with asyncio.timeout(seconds):
                while size and not self.try_resize(size):
                    await self._budget.released.wait()
        except TimeoutError:
            raise HTTPError(
                "the server holds too many answers that clients have yet to read. Try again later",
                HTTPStatus.SERVICE_UNAVAILABLE,
            ) from None

    def resize(self, size: int) -> None:
        """Account for memory that is in use already, whether or not it fits."""
        self._hold(self._counted(size))

    def _counted(self, size: int) -> int:
        """Cap a request's share, so that one larger than the budget can still run, alone."""
        return min(size, self._budget.limit * 3 // 4)

    def _hold(self, size: int) -> None:
        budget, released = self._budget, self._held - size
        budget.free, self._held = budget.free + released, size
        if released > 0:
            budget.released.set()
            budget.released.clear()
