"""Find a prepared model in the cache, or be the one process that prepares it."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from onnxkiln.base.errors import KilnError, ModelError
from onnxkiln.base.notices import inform, warn
from onnxkiln.base.options import Options
from onnxkiln.base.runner import Watch
from onnxkiln.runtime.loaded import Prepared
from onnxkiln.runtime.lookup.source import IN_MEMORY, Source, has_changed, require_whole
from onnxkiln.store.cache import Cache
from onnxkiln.store.entry import Entry, retire
from onnxkiln.store.files import write_files
from onnxkiln.targets.manifest import decode_manifest, encode_manifest
from onnxkiln.targets.target import Json, facts_here, target_named

if TYPE_CHECKING:
    from onnxkiln.store.scratch import Scratch


class Order(NamedTuple):
    """One wish for a prepared model."""

    key: str
    source: Source
    options: Options
    targets: Sequence[str]  # In order of preference.
    watch: Watch
    may_prepare: bool = True
    exact: bool = False  # Prepare again rather than use what was built for a lesser CPU.
    must_last: bool = False  # A temporary cache is of no use.


def obtain(cache: Cache, order: Order) -> Prepared:
    """Give the prepared model. Raises ModelError if there is none and none may be made."""
    if found := _find(cache, order):
        return found
    if not order.may_prepare:
        why = "" if cache.trusted else " (which belongs to another user, and so is not trusted)"
        raise ModelError(
            f"{order.source.label} is not prepared in {cache.root}{why} for these options, this "
            "CPU or device and these library versions, and prepare=False forbids preparing it. "
            "Run `onnxkiln prepare` with the same options first."
        )
    if obstacle := cache.obstacle():
        if found := _find(cache, order._replace(exact=False)):
            return found
        problem = f"the cache {cache.root} is not writable: {obstacle}"
        if order.must_last:
            raise KilnError(f"{problem}. Set ONNXKILN_CACHE to another folder.")
        warn(
            f"{problem}. Every process will prepare its models anew; set ONNXKILN_CACHE to "
            "another folder.",
            once_for=cache.root,
        )
    try:
        if obstacle:
            cache = Cache(_stand_in().path)
            cache.obstacle()
        with cache.lock(order.key, lambda: order.watch(0.0)):
            return _find(cache, order) or _build(cache, order)
    except OSError as error:
        raise KilnError(
            f"cannot store {order.source.label} in the cache {cache.root}: "
            f"{error.strerror or error}"
        ) from error


def _find(cache: Cache, order: Order) -> Prepared | None:
    entries = cache.find(order.key)
    try:
        while entry := _best_fit(entries, order):
            entries.remove(entry)
            try:
                entry.verify(cache.notes)
            except (OSError, ValueError) as error:
                inform(f"the cache entry {entry.folder} is damaged: {error}")
                if isinstance(error, FileNotFoundError | ValueError):
                    retire(entry.folder)
                entry.close()
            else:
                entry.mark_used()
                return _from_entry(entry, order.source)
        return None
    finally:
        for other in entries:
            other.close()


def _best_fit(entries: Sequence[Entry], order: Order) -> Entry | None:
    """Of the entries that can run here, choose the one that uses most of this CPU."""
    best: tuple[Entry, str, Json] | None = None
    for entry in entries:
        manifest = entry.content["manifest"]
        name, facts = manifest["report"]["target"], manifest["facts"]
        fits, here = target_named(name).fits, facts_here(name, order.options)
        if facts == here:
            return entry
        is_better = best is None or (best[1] == name and fits(best[2], facts))
        if is_better and not order.exact and fits(facts, here):
            best = entry, name, facts
    return best[0] if best else None


def _build(cache: Cache, order: Order) -> Prepared:
    from onnxkiln.preparation.attempts import prepare_on_first_able
    from onnxkiln.store.pruning import prune, size_limit, sweep

    source, limit = order.source, size_limit()
    require_whole(source)
    sweep(cache)
    inform(f"preparing {source.label}")
    with ExitStack() as on_failure:
        entry = cache.begin(order.key)
        on_failure.callback(entry.close)
        if source.label == IN_MEMORY:  # Kept here, so that no session has to keep it in memory.
            write_files(source.files, entry.folder / "source")
            path = entry.folder / "source" / source.name
        else:
            path = source.path()
        manifest = prepare_on_first_able(
            order.targets, path, source.label, order.options, entry.folder / "prepared", order.watch
        )
        if has_changed(source, cache.notes):
            raise ModelError(f"{source.label} changed while it was being prepared. Load it again.")
        content = {"model": _lasting_name(source), "manifest": encode_manifest(manifest)}
        entry.publish(content, cache.entries / entry.folder.name)
        prune(cache, limit)
        on_failure.pop_all()
    return _from_entry(entry, source)


def _from_entry(entry: Entry, source: Source) -> Prepared:
    if source.label == IN_MEMORY and (kept := entry.files("source")).names:
        source = source._replace(files=kept, name=min(kept.names, key=len))
    return Prepared(
        manifest=decode_manifest(entry.content["manifest"]),
        files=entry.files("prepared"),
        place=str(entry.folder),
        source=lambda: source,
        release=entry.close,
        discard=lambda: retire(entry.folder),
    )


def _lasting_name(source: Source) -> str:
    if source.label == IN_MEMORY:
        return "(from memory)"
    return source.label if source.label.startswith("hf://") else str(Path(source.label).absolute())


@functools.cache
def _stand_in() -> "Scratch":
    """A cache for this process alone."""
    from onnxkiln.store.scratch import Scratch

    return Scratch()
