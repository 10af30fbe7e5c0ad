"""Passes an order to load or unload from the worker that received it to all the others."""

import json
import os
import time
from pathlib import Path
from typing import Literal

import xxhash

Action = Literal["load", "unload"]


class Orders:
    """Keeps the latest order for each model as a file in a folder that the workers share."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._seen: dict[str, str] = {}

    def give(self, action: Action, model: str) -> None:
        if self._folder is None:
            return
        self._seen[model] = stamp = f"{os.getpid()}-{time.time_ns()}"
        draft = self._folder / f"{stamp}.draft"
        draft.write_text(json.dumps([stamp, action, model]))
        draft.replace(self._folder / f"{xxhash.xxh3_128_hexdigest(ascii(model).encode())}.order")

    def news(self) -> list[tuple[Action, str]]:
        """The orders that this worker has not yet seen."""
        fresh = []
        for path in self._folder.glob("*.order") if self._folder else ():
            stamp, action, model = json.loads(path.read_text())
            if self._seen.get(model) != stamp:
                self._seen[model] = stamp
                fresh.append((action, model))
        return fresh
