"""Passes commands among a server's workers, through its temporary folder."""

import json
import os
import time
from pathlib import Path
from typing import Literal

import xxhash

Action = Literal["load", "unload"]


class Broadcast:
    """Passes load and unload commands to all workers. Each model has a file with its latest."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._seen: dict[str, str] = {}

    def send(self, action: Action, model: str) -> None:
        if self._folder is None:
            return
        self._seen[model] = stamp = f"{os.getpid()}-{time.time_ns()}"
        draft = self._folder / f"{stamp}.draft"
        draft.write_text(json.dumps([stamp, action, model]))
        draft.replace(self._folder / f"{xxhash.xxh3_128_hexdigest(ascii(model).encode())}.command")

    def receive(self) -> list[tuple[Action, str]]:
        """The commands that this worker has not yet seen."""
        fresh = []
        for path in self._folder.glob("*.command") if self._folder else ():
            stamp, action, model = json.loads(path.read_text())
            if self._seen.get(model) != stamp:
                self._seen[model] = stamp
                fresh.append((action, model))
        return fresh
