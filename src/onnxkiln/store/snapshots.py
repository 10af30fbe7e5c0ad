"""Copies of a user's files that nothing writes to, so that a session can map them.

A snapshot is made once for each content, and processes share it. It lies in the cache or, if that
cannot take it, in the user's temporary folder, from which its last user removes it. Where neither
can be written, it is read into memory. It is verified before its first use in each session.
"""

import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, SupportsIndex

import xxhash

from onnxkiln.base.errors import ModelError
from onnxkiln.base.notices import inform
from onnxkiln.base.system import local_name, private_pages, unless_held, user_temporary_folder
from onnxkiln.store.cache import Cache
from onnxkiln.store.digests import digest_of, digest_of_json
from onnxkiln.store.entry import Entry, remove, retire
from onnxkiln.store.files import BufferFiles, MappedFiles

_FILES = "files"  # The subfolder of an entry that holds them.


class Original(NamedTuple):
    """Files as they were at one time."""

    names: Collection[str]
    digest: str  # Of the list of their digests.
    read: Callable[[str], Iterable[bytes | memoryview]]  # Gives one as it is now, in chunks.
    paths: tuple[Path, ...]  # The user's files that hold them.
    source_digest: str  # Of the ONNX model that they belong to.

    @property
    def key(self) -> str:
        # Digests can be forged, so an untrusted source model must not share a key with code.
        is_source = self.digest == self.source_digest
        return digest_of_json([is_source, self.digest, [*self.names]])


class Snapshot:
    """A `Files`. Nothing is copied before `hold` or the first use.

    Any use raises ModelError if no sound copy exists and the original has changed.
    """

    def __init__(self, cache: Cache, original: Original, threads: int = 1) -> None:
        self._cache, self._original, self._threads = cache, original, threads
        self.names = original.names
        self._copy: _Copy | None = None

    def hold(self) -> None:
        """Find or make the copy. It then outlasts the original, and the cache too."""
        self._held()

    def verify(self) -> None:
        """Hash the copy, once. A damaged one is made again."""
        self._verified()

    def view(self, name: str) -> memoryview:
        return self._verified().view(name)

    def folder(self) -> Path:
        return self._verified().folder()

    def close(self) -> None:
        copy, self._copy = self._copy, None
        if copy is not None:
            copy.release()

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self._verified().__reduce_ex__(protocol)

    def _held(self) -> "_Copy":
        copy = self._copy = self._copy or _obtain(self._cache, self._original)
        return copy

    def _verified(self) -> BufferFiles:
        copy = self._held()
        if not copy.is_sound(self._threads):
            copy.release()
            copy = self._copy = _obtain(self._cache, self._original, verify_on=self._threads)
        return copy.files


class _Copy:
    """The files of a snapshot, and the entry that they lie in, if they lie in one."""

    def __init__(self, original: Original, entry: Entry | None, *, temporary: bool = False) -> None:
        self._original, self._entry = original, entry
        self.is_verified = entry is None
        self.release = weakref.finalize(self, _release, entry, temporary)
        self.files = (
            MappedFiles(entry.folder / _FILES, original.names) if entry else _read(original)
        )

    def is_sound(self, threads: int) -> bool:
        if not self.is_verified and self._entry and isinstance(self.files, MappedFiles):
            if self._entry.is_sound(threads):
                self.is_verified = True
            else:
                with suppress(ModelError):  # The mappings outlast a cache that was only deleted.
                    self.is_verified = not self.files.is_unmoved() and self._has_original_digest()
        return self.is_verified

    def _has_original_digest(self) -> bool:
        digests = [digest_of(self.files.view(name)) for name in self._original.names]
        return digest_of_json(digests) == self._original.digest


def _release(entry: Entry | None, temporary: bool) -> None:
    if entry is not None:
        entry.close()
        if temporary:
            remove(entry.folder)


def _obtain(cache: Cache, original: Original, verify_on: int | None = None) -> _Copy:
    """With `verify_on`, an existing copy is taken only once that many threads have verified it."""
    for temporary in (False, True):
        try:
            place = Cache(user_temporary_folder()) if temporary else cache
            return _find_or_make(place, original, temporary, verify_on)
        except OSError as error:
            inform(f"cannot store a copy of {original.paths[0]}: {error}")
    return _Copy(original, None)


def _find_or_make(
    cache: Cache, original: Original, temporary: bool, verify_on: int | None
) -> _Copy:
    def find() -> _Copy | None:
        for entry in cache.find(original.key, copies=True):
            if verify_on is not None and not entry.is_sound(verify_on):
                continue
            try:
                copy = _Copy(original, entry, temporary=temporary)
            except OSError:  # A file is missing.
                retire(entry.folder)
                entry.close()
                continue
            copy.is_verified = verify_on is not None
            entry.mark_used(str(original.paths[0]), original.paths)
            return copy
        return None

    while (copy := find()) is None:
        if obstacle := cache.obstacle():
            raise OSError(f"{cache.root} is not writable: {obstacle}")
        # Of processes that start together, one copies. A small installation has no filelock.
        with suppress(BlockingIOError), unless_held(cache.locks / original.key):
            return find() or _make(cache, original, temporary)
        time.sleep(0.01)
    return copy


def _make(cache: Cache, original: Original, temporary: bool) -> _Copy:
    from onnxkiln.store.pruning import prune, size_limit

    limit = 0 if temporary else size_limit()
    with ExitStack() as on_failure:
        entry = cache.begin(original.key)
        on_failure.callback(entry.close)
        for name, chunks in _checked_chunks(original):
            path = entry.folder / _FILES / local_name(name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.writelines(chunks)
        content = {"model": str(original.paths[0]), "source": original.source_digest}
        # What a power cut damages is found when it is verified, and is copied again.
        entry.publish(content, original.paths, cache.copies / entry.folder.name, durable=False)
        copy = _Copy(original, entry, temporary=temporary)
        copy.is_verified = True
        prune(cache, limit)
        on_failure.pop_all()
    return copy


def _read(original: Original) -> BufferFiles:
    """Each file starts a page, as it would in a mapping."""
    views = {}
    for name, chunks in _checked_chunks(original):
        parts, end = list(chunks)[::-1], 0
        pages = private_pages(sum(map(len, parts)) or 1)
        while parts:
            part = parts.pop()
            pages[end : end + len(part)] = part
            end += len(part)
        views[name] = pages[:end].toreadonly()
    return BufferFiles(views)


def _checked_chunks(original: Original) -> Iterator[tuple[str, Iterator[bytes | memoryview]]]:
    """Yield each file's chunks, and raise after the last file if they are not the original's."""
    changed, digests = f"{original.paths[0]} has changed or gone since it was opened", []

    def chunks(name: str) -> Iterator[bytes | memoryview]:
        state = xxhash.xxh3_128()
        try:
            for chunk in original.read(name):
                state.update(chunk)
                yield chunk
        except OSError as error:
            raise ModelError(f"{changed}: {error.strerror}") from error
        digests.append(state.hexdigest())

    for name in original.names:
        yield name, chunks(name)
    if digest_of_json(digests) != original.digest:
        raise ModelError(changed)
