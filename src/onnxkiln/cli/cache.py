"""`onnxkiln cache list | verify | remove | prune | clear`."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option, Typer

from onnxkiln.base.errors import KilnError, ModelError
from onnxkiln.cli.arguments import CacheDir, Json, Model
from onnxkiln.cli.printing import describe_bytes, describe_entries, print_json, print_table

if TYPE_CHECKING:
    from onnxkiln.store.cache import Cache
    from onnxkiln.store.pruning import Listed

command = Typer(add_completion=False, no_args_is_help=True, help="Look after the cache.")


@command.command("list")
def list_(cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """List the prepared models, the most recently used first."""
    from onnxkiln.store.cache import Cache
    from onnxkiln.store.pruning import list_copies, list_entries, size_limit

    cache = Cache(cache_dir)
    rows = [_describe(entry) for entry in list_entries(cache)]
    copied = sum(copy.size for copy in list_copies(cache))
    total, limit = copied + sum(row["bytes"] for row in rows), size_limit()
    if as_json:
        print_json({"folder": cache.root, "bytes": total, "limit": limit, "entries": rows})
        return
    if rows:
        columns = ("model", "target", "precision", "cpu", "check", "last_used")
        print_table(
            ["model", "target", "precision", "cpu", "check", "last used", ">size"],
            (
                [*(row[name] or "" for name in columns), describe_bytes(row["bytes"])]
                for row in rows
            ),
        )
    held = f"{describe_bytes(total)} of {describe_bytes(limit)}"
    if copied:
        held += f", with {describe_bytes(copied)} in copies of models and .kiln files"
    print(f"{describe_entries(len(rows))} in {cache.root}: {held}.")


@command.command()
def verify(cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Hash every file of every entry, and remove the entries that are damaged."""
    from onnxkiln.store import pruning
    from onnxkiln.store.cache import Cache

    cache = Cache(cache_dir)
    sound, damaged = pruning.verify(cache if cache.trusted else _writable(cache_dir))
    if as_json:
        print_json({"sound": sound, "damaged": damaged})
    else:
        for entry in damaged:
            outcome = "Removed" if entry.removed else "Cannot remove"
            print(f"{outcome} the damaged entry of {entry.model or entry.folder}: {entry.cause}")
        print(
            f"Verified {describe_entries(sound + len(damaged))}: {len(damaged) or 'none'} damaged."
        )
    if not all(entry.removed for entry in damaged):
        raise Exit(1)


@command.command()
def remove(model: Model, cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Remove a model's entries, for all options. Sessions that are open go on working."""
    from onnxkiln.runtime.lookup.listing import copies_of, entries_of
    from onnxkiln.runtime.lookup.origin import source_of
    from onnxkiln.store import pruning

    cache = _writable(cache_dir)
    try:  # An address is matched by name, so that nothing is downloaded.
        digest = None if model.startswith("hf://") else source_of(model, cache).digest
    except ModelError:
        digest = None
        # A file that has gone may have entries.
        if not (entries_of(cache, model, digest) or copies_of(cache, model, digest)):
            raise
    found = [*entries_of(cache, model, digest), *copies_of(cache, model, digest)]
    _print_removed(pruning.remove_entries(found), as_json)


@command.command()
def prune(
    max_size: Annotated[
        str | None,
        Option(
            "--max-size", "--limit", metavar="SIZE", help="Such as 2G. Also ONNXKILN_CACHE_LIMIT."
        ),
    ] = None,
    cache_dir: CacheDir = None,
    as_json: Json = False,
) -> None:
    """Remove the least recently used entries that are not in use, down to the size limit."""
    from onnxkiln.base.options import parse_size
    from onnxkiln.store import pruning

    limit = pruning.size_limit() if max_size is None else parse_size(max_size, "--max-size")
    _print_removed(pruning.prune(_writable(cache_dir), limit), as_json)


@command.command()
def clear(cache_dir: CacheDir = None, as_json: Json = False) -> None:
    """Remove every entry. Sessions that are open go on working."""
    from onnxkiln.store import pruning

    _print_removed(pruning.clear(_writable(cache_dir)), as_json)


def _writable(folder: CacheDir) -> "Cache":
    from onnxkiln.store.cache import Cache

    cache = Cache(folder)
    if cache.entries.exists() and (obstacle := cache.obstacle()):
        raise KilnError(f"cannot change the cache {cache.root}: {obstacle}")
    return cache


def _describe(entry: "Listed") -> dict[str, Any]:
    # Another release may have written it, so nothing is taken for granted.
    manifest = entry.content.get("manifest", {})
    report = manifest.get("report", {})
    return {
        "model": entry.content.get("model"),
        "target": report.get("target"),
        "precision": report.get("precision"),
        "cpu": manifest.get("facts", {}).get("cpu_name"),
        "check": report.get("check", {}).get("status"),
        "last_used": time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used)),
        "bytes": entry.size,
        "folder": entry.folder,
    }


def _print_removed(entries: Sequence["Listed"], as_json: bool) -> None:

    freed = sum(entry.size for entry in entries)
    if as_json:
        print_json({"bytes": freed, "removed": [_describe(entry) for entry in entries]})
    else:
        print(f"Removed {describe_entries(len(entries))}, {describe_bytes(freed)}.")
