"""Content digests, and a stat cache that keeps a fact about a file while the file is unchanged.

The digests detect change and damage. They are not signatures: trust comes from who owns a file.
"""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from onnxkiln.base.access import admit, readers_of
from onnxkiln.base.system import change_time, is_trusted

T = TypeVar("T")

CHUNK = 2**18  # What is read at once. It stays in the L2 cache until it is hashed.
_PIECE = 2**22


def digest_of(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_of_json(value: object) -> str:
    return digest_of(json.dumps(value, sort_keys=True).encode())


def digest_of_file(path: Path) -> str:
    import hashlib  # It loads OpenSSL, which a warm start can do without.

    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def chunks_of(path: Path) -> Iterator[bytes]:
    """Read without mapping, since someone may truncate the file meanwhile."""
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHUNK):
            yield chunk


def digest_in_pieces(
    data: memoryview, threads: int, meanwhile: Callable[[], object] | None = None
) -> str:
    """A digest of the digests of pieces, so that several threads can share the work.

    If other threads do help, this one calls `meanwhile` before it joins in.
    """
    starts = range(0, len(data), _PIECE)
    digests, unclaimed = [b""] * len(starts), iter(starts)

    def work() -> None:
        for start in unclaimed:  # xxhash releases the GIL.
            digests[start // _PIECE] = xxhash.xxh3_128_digest(data[start : start + _PIECE])

    workers = []
    with suppress(RuntimeError):  # The process may start no more threads.
        for _ in range(min(threads, len(starts) // 2) - 1):
            worker = threading.Thread(target=work, name="onnxkiln-verify")
            worker.start()
            workers.append(worker)
    try:
        if workers and meanwhile:
            meanwhile()
        work()
    finally:
        for worker in workers:
            worker.join()
    return digest_of(b"".join(digests))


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
    """Read a sealed file that no other user can have written, or raise OSError or ValueError."""
    with path.open("rb") as file:
        if not is_trusted(os.fstat(file.fileno())):
            raise ValueError("another user can write it")
        return unseal(file.read())


def stamp_of(path: Path) -> list[int]:
    """The stat fields that show a change. A program can set the mtime back, but not the ctime."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, change_time(path, status)]


class StatCache:
    """Caches facts about files, each in a small note in a folder. With no folder, it keeps none."""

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
        reliable = is_reliable(stamp)
        fact = compute()
        if reliable and stamp == stamp_of(path):
            _write_note(note, path, {"stamp": stamp, "fact": fact})
        return fact

    def digest(self, path: Path) -> str:
        return self.get(path, "digest", lambda: digest_of_file(path))

    def remember(self, key: object, path: Path, fact: object) -> None:
        """Keep a JSON value under a key, for as long as a file or folder exists."""
        if self._folder is not None:
            with suppress(OSError):
                for folder in (self._folder.parent, self._folder):
                    folder.mkdir(0o755, parents=True, exist_ok=True)
            _write_note(self._folder / digest_of_json(key), path, {"stamp": None, "fact": fact})

    def recall(self, key: object) -> Any:
        """Give what `remember` was given, or None."""
        if self._folder is not None:
            with suppress(OSError, ValueError):
                return read_sealed(self._folder / digest_of_json(key))["fact"]
        return None


def _write_note(note: Path, path: Path, fields: dict[str, Any]) -> None:
    """A reader of a half-written note finds its checksum wrong, and does without it."""
    with suppress(OSError), open(note, "wb", opener=_open_private) as file:
        admit(note, readers_of([path], note), 0o644)
        file.write(seal({"path": str(path), **fields}))


def is_reliable(stamp: list[int]) -> bool:
    """A write within the same tick of the file system's clock would leave the stamp as it is."""
    changed = stamp[-1]
    if changed < 10**18:  # Before 2001: a reproducible build, which gives all files one time.
        return False
    tick = 2 * 10**9 if changed % 10**9 == 0 else 2 * 10**7
    return time.time_ns() - changed > tick


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o600)
