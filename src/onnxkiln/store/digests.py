"""Content digests, and a stat cache that keeps a fact about a file while the file is unchanged.

The digests detect change and damage. They are not signatures: trust comes from who owns a file.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from onnxkiln.base.system import change_time, is_trusted

T = TypeVar("T")


def digest_of(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_of_json(value: object) -> str:
    return digest_of(json.dumps(value, sort_keys=True).encode())


def digest_of_file(path: Path) -> str:
    # Read and not mapped, since someone may truncate it meanwhile.
    state = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(2**18):
            state.update(chunk)
    return state.hexdigest()


def seal(value: object) -> bytes:
    """Write JSON behind a line that holds its digest."""
    text = json.dumps(value).encode()
    return digest_of(text).encode() + b"\n" + text


def unseal(data: bytes) -> Any:
    """Read what `seal` wrote, or raise ValueError."""
    digest, _, text = data.partition(b"\n")
    if digest != digest_of(text).encode():
        raise ValueError("its checksum is wrong")
    return json.loads(text)


def read_sealed(path: Path) -> Any:
    """Read a sealed file that no stranger can have written, or raise OSError or ValueError."""
    with path.open("rb") as file:
        if not is_trusted(os.fstat(file.fileno())):
            raise ValueError("another user can write it")
        return unseal(file.read())


def stamp_of(path: Path) -> list[int]:
    """What changes when a file does. A program can set the mtime back, but not the ctime."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, change_time(path, status)]


class StatCache:
    """Facts about files, one note for each, in a folder. Without the folder nothing is kept."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def get(self, path: Path, topic: str, compute: Callable[[], T]) -> T:
        """Give the JSON value that `compute` gives, calling it only if the file has changed.

        Notes outlive releases, so a fact that changes its form needs a new topic.
        """
        if self._folder is None:
            return compute()
        note = self._folder / digest_of_json([str(path), topic])
        stamp = stamp_of(path)
        with suppress(OSError, ValueError):
            remembered = read_sealed(note)
            if remembered["stamp"] == stamp:
                fact: T = remembered["fact"]
                return fact
        reliable = _is_reliable(stamp)
        fact = compute()
        if reliable and stamp == stamp_of(path):
            # A reader of a half-written note finds its checksum wrong, and does without it.
            with suppress(OSError), open(note, "wb", opener=_readable_by_all) as file:
                file.write(seal({"path": str(path), "stamp": stamp, "fact": fact}))
        return fact

    def digest(self, path: Path) -> str:
        return self.get(path, "digest", lambda: digest_of_file(path))


def _is_reliable(stamp: list[int]) -> bool:
    """A write within the same tick of the file system's clock would leave the stamp as it is."""
    changed = stamp[-1]
    if changed < 10**18:  # Before 2001: a reproducible image, in which all versions look alike.
        return False
    tick = 2 * 10**9 if changed % 10**9 == 0 else 2 * 10**7
    return time.time_ns() - changed > tick


def _readable_by_all(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o644)
