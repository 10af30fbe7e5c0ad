"""Find a prepared model in the cache, or be the one process that prepares it."""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

from onnxkiln.base.errors import KilnError, ModelError
from onnxkiln.base.notices import inform, warn
from onnxkiln.base.options import Options, encode_options
from onnxkiln.base.runner import Watch
from onnxkiln.runtime.lookup.source import IN_MEMORY, Source, has_changed, require_whole
from onnxkiln.store.cache import Cache
from onnxkiln.store.digests import chunks_of, digest_of, digest_of_json, stamp_of
from onnxkiln.store.entry import Entry, retire
from onnxkiln.store.files import Files, FolderFiles, Scratch, pin, write_files
from onnxkiln.store.release import code_digest, library_versions
from onnxkiln.targets.manifest import Manifest, decode_manifest, encode_manifest
from onnxkiln.targets.target import Json, facts_here, target_named


class Prepared(NamedTuple):
    """What preparing made, in the cache or in a .kiln file. It stays there until `release`."""

    manifest: Manifest
    files: Files
    place: str  # The entry's folder or the file's digest: it identifies the preparation.
    source: Callable[[], Source]
    release: Callable[[], None] = lambda: None
    discard: Callable[[], None] | None = None  # Removes it from the cache.


class Query(NamedTuple):
    """Which prepared model is wanted."""

    source: Source
    options: Options
    targets: Sequence[str]  # In order of preference.
    exact: bool = False  # Prepare again rather than use what was built for a lesser CPU.
    threads: int = 1  # How many may verify it.

    @property
    def key(self) -> str:
        return entry_key(self.source.digest, self.options, self.targets)


def entry_key(source_digest: str, options: Options, targets: Sequence[str]) -> str:
    """Everything that decides what preparing makes, except the CPU, the device and the libraries.

    Those are kept in the entry, since one for a lesser CPU will do, and a library may be absent.
    """
    return digest_of_json([source_digest, options_digest(options), targets, code_digest()])


def options_digest(options: Options) -> str:
    return digest_of_json(keyed_options(options))


def keyed_options(options: Options) -> dict[str, Any]:
    fields, sample_values = encode_options(options)
    for name in ("target", "cpu", "require_device"):
        del fields[name]
    samples = [fields["samples"], digest_of(sample_values)]
    return fields | {"samples": digest_of_json(samples) if options.samples else None}


def has_same_libraries(content: Json) -> bool:
    """Whether those installed here prepared an entry. Running native code needs none of them."""
    return set(library_versions()) <= set(content["libraries"])


def prepare(cache: Cache, query: Query, watch: Watch, *, persistent: bool = False) -> Prepared:
    """Prepare a model that was not found, or wait for the process that is doing so.

    With `persistent`, a cache that cannot be written is an error.
    """
    if cache.obstacle() and (found := find(cache, query._replace(exact=False))):
        return found
    try:
        cache = writable(cache, persistent=persistent)
        with cache.lock(query.key, lambda: watch(0.0)):
            return find(cache, query) or _build(cache, query, watch)
    except OSError as error:
        raise KilnError(
            f"cannot store {query.source.label} in the cache {cache.root}: "
            f"{error.strerror or error}"
        ) from error


def writable(cache: Cache, *, persistent: bool = False) -> Cache:
    """Give the cache or, if it cannot be written, one that lasts as long as this process."""
    obstacle = cache.obstacle()
    if obstacle is None:
        return cache
    problem = f"the cache {cache.root} is not writable: {obstacle}"
    if persistent:
        raise KilnError(f"{problem}. Set ONNXKILN_CACHE to another folder.")
    warn(
        f"{problem}. Every process will prepare its models anew; set ONNXKILN_CACHE to "
        "another folder.",
        once_for=cache.root,
    )
    temporary = Cache(_temporary_folder().path)
    temporary.obstacle()
    return temporary


def find(cache: Cache, query: Query) -> Prepared | None:
    entries = cache.find(query.key)
    try:
        while entry := _best_fit(entries, query):
            entries.remove(entry)
            is_native = entry.content["manifest"]["report"]["target"] == "native"
            if entry.is_sound(query.threads, _import_engine if is_native else None):
                entry.mark_used(listed_name(query.source.label), query.source.paths)
                return _from_entry(entry, query.source)
        return None
    finally:
        for other in entries:
            other.close()


def _import_engine() -> None:
    """It takes about as long as verifying a small model's weights, which other threads can do."""
    importlib.import_module("onnxkiln.engine.program")


def _best_fit(entries: Sequence[Entry], query: Query) -> Entry | None:
    """Of the entries that can run here, choose the one that uses most of this CPU."""
    best: tuple[Entry, str, Json] | None = None
    for entry in entries:
        if not has_same_libraries(entry.content):
            continue
        manifest = entry.content["manifest"]
        name, facts = manifest["report"]["target"], manifest["facts"]
        fits, here = target_named(name).fits, facts_here(name, query.options)
        if facts == here:
            return entry
        is_better = best is None or (best[1] == name and fits(best[2], facts))
        if is_better and not query.exact and fits(facts, here):
            best = entry, name, facts
    return best[0] if best else None


def _build(cache: Cache, query: Query, watch: Watch) -> Prepared:
    from onnxkiln.preparation.supervisor import prepare_with_fallback
    from onnxkiln.store.pruning import prune, size_limit, sweep

    source, limit = query.source, size_limit()
    require_whole(source)
    sweep(cache)
    inform(f"preparing {source.label}")
    stamps = _stamps(source)
    with ExitStack() as on_failure:
        entry = cache.begin(query.key)
        on_failure.callback(entry.close)
        if source.label == IN_MEMORY:  # Kept here, so that no session has to keep it in memory.
            write_files(source.files, entry.folder / "source")
            path = entry.folder / "source" / source.name
        else:
            path = source.path()
        manifest = prepare_with_fallback(
            query.targets, path, source.label, query.options, entry.folder / "prepared", watch
        )
        if has_changed(source, cache.stat_cache):
            raise ModelError(f"{source.label} changed while it was being prepared. Load it again.")
        if _stamps(source) != stamps:  # It may have held other weights for a while.
            on_failure.close()
            return _build(cache, query._replace(source=pinned(source, cache)), watch)
        content = {
            "model": listed_name(source.label),
            "source": source.digest,
            "options": keyed_options(query.options) | {"target": query.targets},
            "code": code_digest(),
            "libraries": library_versions(),
            "manifest": encode_manifest(manifest),
        }
        entry.publish(content, source.paths, cache.entries / entry.folder.name)
        prune(cache, limit)
        on_failure.pop_all()
    return _from_entry(entry, source)


def _stamps(source: Source) -> list[list[int]] | None:
    with suppress(OSError):
        if isinstance(source.files, FolderFiles):
            return [stamp_of(source.files.folder() / name) for name in source.files.names]
    return None


def _from_entry(entry: Entry, source: Source) -> Prepared:
    if source.label == IN_MEMORY and (kept := entry.files("source")).names:
        source = source._replace(files=pin(kept), name=min(kept.names, key=len))
    return Prepared(
        manifest=decode_manifest(entry.content["manifest"]),
        files=entry.files("prepared"),
        place=str(entry.folder),
        source=lambda: source,
        release=entry.close,
        discard=lambda: retire(entry.folder),
    )


def pinned(source: Source, cache: Cache, threads: int = 1) -> Source:
    """Give a source that stays as it is, whatever happens to the user's files."""
    from onnxkiln.store.snapshots import Original, Snapshot

    files = source.files
    if isinstance(files, FolderFiles):
        folder = files.folder()
        original = Original(
            names=files.names,
            digest=source.digest,
            read=lambda name: chunks_of(folder / name),
            paths=source.paths,
            source_digest=source.digest,
        )
        files = Snapshot(cache, original, threads)
    if isinstance(files, Snapshot):
        files.hold()
    return source._replace(files=files)


def listed_name(label: str) -> str:
    if label == IN_MEMORY:
        return "(from memory)"
    return label if label.startswith("hf://") else str(Path(label).absolute())


@functools.cache
def _temporary_folder() -> Scratch:
    return Scratch()
