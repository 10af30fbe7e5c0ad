"""Listing, verifying and pruning the cache, without disturbing the sessions that use it."""

import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnxkiln.base.cpu import usable_cores
from onnxkiln.base.options import size_from_environment
from onnxkiln.store.cache import Cache
from onnxkiln.store.digests import read_sealed, stamp_of
from onnxkiln.store.entry import HELD, RECORD, Entry, remove, retire

DEFAULT_LIMIT = 10 * 2**30

# The cache may have been pointed at a folder that holds other things. Only these names are ours.
_OURS = re.compile(r"[0-9a-f]{32}(-[0-9a-f]{8}(\.gone)?)?")


class Listed(NamedTuple):
    folder: Path
    size: int
    last_used: float
    content: Mapping[str, Any]


class Damaged(NamedTuple):
    model: str | None
    folder: Path
    cause: str
    removed: bool


def size_limit() -> int:
    limit = size_from_environment("ONNXKILN_CACHE_LIMIT")
    return DEFAULT_LIMIT if limit is None else limit


def list_entries(cache: Cache) -> list[Listed]:
    """Give the prepared models, the most recently used first."""
    return _list(_ours_in(cache.entries))


def list_copies(cache: Cache) -> list[Listed]:
    """Give the snapshots of the user's files, likewise."""
    return _list(_ours_in(cache.copies))


def has_closed_entry(cache: Cache, key: str) -> bool:
    """Whether a key has an entry that this user may not read."""
    folders = (each for each in _ours_in(cache.entries) if each.name.startswith(key))
    return not all(os.access(folder, os.X_OK) for folder in folders)


def _list(folders: Sequence[Path]) -> list[Listed]:
    listed = []
    for folder in folders:
        with suppress(OSError, ValueError):
            record = read_sealed(folder / RECORD)
            size = sum(size for size, *_ in record["files"].values())
            listed.append(Listed(folder, size, folder.stat().st_mtime, record["content"]))
    return sorted(listed, key=lambda entry: -entry.last_used)


def prune(cache: Cache, limit: int) -> list[Listed]:
    """Remove leftovers, then the least recently used entries that nobody holds. Return those."""
    sweep(cache)
    entries = _list(_published(cache))
    total = sum(entry.size for entry in entries)
    removed = []
    for entry in reversed(entries):
        if total > limit and remove(entry.folder):
            total -= entry.size
            removed.append(entry)
    return removed


def remove_entries(entries: Sequence[Listed]) -> list[Listed]:
    """Return those that went. The files of one that is in use go when its last user closes it."""
    for entry in entries:
        retire(entry.folder)
    return [entry for entry in entries if not (entry.folder / RECORD).exists()]


def clear(cache: Cache) -> list[Listed]:
    removed = remove_entries(_list(_published(cache)))
    shutil.rmtree(cache.queue, ignore_errors=True)
    sweep(cache)
    _remove_notes(cache)
    _remove_locks(cache, older_than=0)
    return removed


def verify(cache: Cache) -> tuple[int, list[Damaged]]:
    """Hash every file of every entry, and remove the damaged ones. Also count the sound ones."""
    _remove_notes(cache)  # So sources and .kiln files are hashed again too, when next loaded.
    sound, damaged = 0, []
    for folder in _published(cache):
        # It may be another user's, or removed already and waiting for its last user.
        if not os.access(folder / RECORD, os.R_OK):
            continue
        content: Mapping[str, Any] = {}
        try:
            with closing(Entry(folder)) as entry:
                entry.read()
                content = entry.content
                entry.verify(usable_cores())
            sound += 1
        except (OSError, ValueError) as error:
            if (folder / RECORD).exists():  # Or another process has just pruned it.
                retire(folder)
                removed = not (folder / RECORD).exists()
                damaged.append(Damaged(content.get("model"), folder, str(error), removed))
    sweep(cache)
    return sound, damaged


def sweep(cache: Cache) -> None:
    """Remove what killed processes left behind, and notes on files that have changed or gone."""
    for folder in _ours_in(cache.building):
        remove(folder)
    for folder in _published(cache):
        try:
            read_sealed(folder / RECORD)
            (folder / HELD).stat()
        except (FileNotFoundError, ValueError):
            remove(folder)
        except OSError:
            continue
    for note in _ours_in(cache.notes):
        if not _is_current(note):
            with suppress(OSError):
                note.unlink()
    _remove_locks(cache, older_than=3600)


def _remove_notes(cache: Cache) -> None:
    for note in _ours_in(cache.notes):
        with suppress(OSError):
            note.unlink()


def _remove_locks(cache: Cache, older_than: float) -> None:
    """A race with a process that takes one is harmless: two would build the same entry."""
    building = {folder.name.partition("-")[0] for folder in _ours_in(cache.building)}
    for lock in _ours_in(cache.locks):
        with suppress(OSError):
            if lock.name not in building and time.time() - lock.stat().st_mtime >= older_than:
                lock.unlink()


def _is_current(note: Path) -> bool:
    try:
        remembered = read_sealed(note)
        stamp = stamp_of(Path(remembered["path"]))
        return remembered.get("stamp") in (None, stamp)
    except (OSError, ValueError):
        return False


def _published(cache: Cache) -> list[Path]:
    return [*_ours_in(cache.entries), *_ours_in(cache.copies)]


def _ours_in(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as found:
            return [
                Path(each) for each in found if _OURS.fullmatch(each.name) and not each.is_symlink()
            ]
    except OSError:
        return []
