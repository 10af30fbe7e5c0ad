"""What a server's workers share through its temporary folder: commands, and copies of models."""

import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import xxhash
from filelock import FileLock

from onnxkiln.base.errors import ModelError
from onnxkiln.base.system import hold, unless_held
from onnxkiln.serving.http.layout import ModelFile, is_local_kiln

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


@contextmanager
def stable_source(file: ModelFile, folder: Path) -> Iterator[str]:
    """A path to load that does not change during the block.

    A .kiln file is mapped in place, so overwriting it would crash the server. The workers load one
    private copy instead, and the last of them removes it.
    """
    if not is_local_kiln(file):
        yield file.source
        return
    copy = folder / f"{xxhash.xxh3_128_hexdigest(ascii(file).encode())}.kiln"
    lock = FileLock(copy.with_suffix(".lock"))
    with lock:
        if not copy.exists():
            draft = copy.with_suffix(".draft")
            try:
                shutil.copyfile(file.source, draft)
                draft.replace(copy)
            finally:
                draft.unlink(missing_ok=True)
        descriptor = hold(copy)
    try:
        yield str(copy)
    except ModelError as error:
        raise ModelError(str(error).replace(str(copy), file.source)) from None
    finally:
        os.close(descriptor)
        with suppress(OSError), lock, unless_held(copy):
            copy.unlink()
