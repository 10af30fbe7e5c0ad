"""Which entries of the cache belong to a model, and why none of them is the one that was wanted."""

import json
import re
from contextlib import suppress
from pathlib import Path

from onnxkiln.base.errors import KilnError
from onnxkiln.runtime.lookup.caching import Query, has_same_libraries, keyed_options, listed_name
from onnxkiln.runtime.lookup.source import IN_MEMORY
from onnxkiln.store.cache import Cache
from onnxkiln.store.pruning import Listed, has_closed_entry, list_copies, list_entries
from onnxkiln.store.release import code_digest, library_versions, other_release
from onnxkiln.targets.target import Json, facts_here, target_named


def entries_of(cache: Cache, label: str, digest: str | None) -> list[Listed]:
    """Those with this content, and those made from whatever this path or address once held."""
    name = None if label == IN_MEMORY else listed_name(label)
    return [
        entry
        for entry in list_entries(cache)
        if name in _names_of(entry) or (digest and entry.content.get("source") == digest)
    ]


def _names_of(entry: Listed) -> tuple[str, str]:
    """An address that was pinned to a commit also goes by its name without the commit."""
    name = str(entry.content.get("model"))
    return name, re.sub(r"^(hf://[^@]+)@[0-9a-f]{40}(?=/)", r"\1", name)


def copies_of(cache: Cache, label: str, digest: str | None) -> list[Listed]:
    """The snapshots of that model, and of whatever its entries were made from."""
    digests = {digest, *(entry.content.get("source") for entry in entries_of(cache, label, digest))}
    return [
        copy
        for copy in list_copies(cache)
        if copy.content.get("model") == listed_name(label) or copy.content.get("source") in digests
    ]


def describe_miss(cache: Cache, query: Query, obstacle: str) -> str:
    """Say what differs from the nearest entry. `obstacle` is why the model is not prepared now."""
    label, entries = query.source.label, entries_of(cache, query.source.label, query.source.digest)
    entries = [each for each in entries if "code" in each.content]  # Others are for `exec`.
    if not cache.trusted:
        cause = "That cache belongs to another user, and so is not trusted."
    elif has_closed_entry(cache, query.key):
        cause = (
            "Its entry is private to the user who prepared it, because the model was given as "
            "bytes, or its files or their folders were not readable by everyone."
        )
    elif not entries:
        names = (str(entry.content.get("model")) for entry in list_entries(cache))
        namesake = next((name for name in names if Path(name).name == Path(label).name), None)
        cause = "That cache has no entry for this model."
        if namesake:
            cause += f" In the nearest entry, of {namesake}, the model's content is different."
    else:
        nearest = min((_differences(entry.content, query) for entry in entries), key=len)
        cause = f"In the nearest entry, {'; '.join(nearest) or 'a file is damaged or not trusted'}."
    return (
        f"{label} is not prepared in {cache.root}, and {obstacle}. {cause} "
        "Run `onnxkiln prepare` with the same options first."
    )


def _differences(entry: Json, query: Query) -> list[str]:
    found = []
    if entry.get("source", query.source.digest) != query.source.digest:
        found.append("the model's content is different")
    if entry.get("code") != code_digest():  # Then the rest may have another form.
        return [*found, f"the code is from {other_release()}"]
    wanted = json.loads(json.dumps(keyed_options(query.options) | {"target": query.targets}))
    for name, value in wanted.items():
        if (stored := entry["options"][name]) != value:
            found.append(_option_difference(name, stored, value))
    if not has_same_libraries(entry):
        stored, here = (" and ".join(each) for each in (entry["libraries"], library_versions()))
        found.append(f"the libraries are {stored}, not {here}".replace(".dist-info", ""))
    target, facts = entry["manifest"]["report"]["target"], entry["manifest"]["facts"]
    if target in query.targets:
        with suppress(KilnError):  # Its device or library is missing here.
            facts_now = facts_here(target, query.options)
            if query.exact or not target_named(target).fits(facts, facts_now):
                found += [
                    f"the {name.replace('_', ' ')} is {value!r}, not {facts_now[name]!r}"
                    for name, value in facts.items()
                    if value != facts_now[name] and name != "features"  # The CPU's name says that.
                ]
    return found


def _option_difference(name: str, stored: object, wanted: object) -> str:
    if name == "samples":
        return "the samples are different" if stored else "there are no samples"
    if name == "formats":
        return "other formats were decided from samples"
    if name == "target":  # It is stored as the list of those to try.
        stored, wanted = (
            it[0] if isinstance(it, list) and len(it) == 1 else "auto" for it in (stored, wanted)
        )
    return f"{name} is {stored!r}, not {wanted!r}"
