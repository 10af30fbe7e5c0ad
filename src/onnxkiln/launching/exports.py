"""Makes the cache entries that the preloaded library opens: an export, and a copy of its source.

A job is the file `KEY.path`, which holds a model's path, or `KEY.bytes`, which holds the model. It
becomes an entry under that key, with an `index` for `c/cache.c`. The index starts with the XXH64 of
the rest, in hex. Then come lines of two strings, each ending in a zero byte:

    S<stamp>  path     A source file, which must still have this inode, size and times
    H<hash>   path     A file that must have this XXH64. A relative path is inside the entry.
    O<hash>   path     A copy of a source file, checked only when it is used. The model comes first.
    M                  The model gives maps.
    R         reason   The model cannot be exported, and ONNX Runtime runs it.
"""

import dataclasses
import fcntl
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import xxhash

from onnxkiln.base.cpu import resolve_cpu
from onnxkiln.base.errors import CheckError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.options import Options, checked_options
from onnxkiln.base.system import local_name, map_file
from onnxkiln.exporting.platforms import resolve_cpus, system_named
from onnxkiln.exporting.writing import ExportSpec, write_export
from onnxkiln.preparation.supervisor import Fault
from onnxkiln.runtime.lookup.caching import listed_name
from onnxkiln.runtime.lookup.origin import paths_of, source_of
from onnxkiln.runtime.lookup.source import IN_MEMORY
from onnxkiln.store.cache import Cache
from onnxkiln.store.digests import is_reliable, stamp_of
from onnxkiln.store.entry import retire
from onnxkiln.store.files import write_files
from onnxkiln.store.pruning import prune, size_limit

Line = tuple[str, str]

_LONGEST_TICK = 2.1  # Seconds that a file's time may need before it shows a further change.


def drain(queue: Path, options: Mapping[str, Any], lock: int) -> None:
    """Do all jobs. `lock` is the descriptor of the queue's lock file, which this process holds."""
    while True:
        while jobs := _jobs_in(queue):
            do_job(jobs[0], options)
        fcntl.flock(lock, fcntl.LOCK_UN)
        if not _jobs_in(queue):  # A job that came just before the unlock started no worker.
            return
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return


def do_job(job: Path, options: Mapping[str, Any]) -> None:
    """Make the job's entry, and remove the job. After an error, the next start asks again."""
    cache = Cache(job.parents[2])
    try:
        with cache.lock(job.stem, lambda: None):
            if job.exists():  # Otherwise another process has done it.
                try:
                    _make_entry(job, options, cache)
                finally:
                    job.unlink(missing_ok=True)
    except (KilnError, OSError) as error:
        print(f"onnxkiln: cannot prepare a model: {error}", file=sys.stderr)
        job.unlink(missing_ok=True)


def _jobs_in(queue: Path) -> list[Path]:
    return [*queue.glob("*.path"), *queue.glob("*.bytes")]


def _make_entry(job: Path, given: Mapping[str, Any], cache: Cache) -> None:
    content = job.read_bytes()
    model = content if job.suffix == ".bytes" else Path(os.fsdecode(content))
    names = given.keys() & {field.name for field in dataclasses.fields(Options)}
    options = checked_options(**{name: given[name] for name in names - {"target"}}, target="native")
    paths = paths_of(model, cache)
    lines = [*_fingerprints(paths)]
    if _has_entry(cache, job.stem, lines):
        return
    label = listed_name(str(model) if isinstance(model, Path) else IN_MEMORY)
    record: dict[str, Any] = {"model": label, "fingerprints": lines}
    with closing(cache.begin(job.stem)) as entry:
        try:
            more, described = _export(model, options, cache, entry.folder)
        except (UnsupportedError, ModelError, CheckError, Fault) as error:
            more, described = [("R", str(error).encode("ascii", "replace").decode())], {}
        if [*_fingerprints(paths)] != lines:
            raise ModelError(f"{label} changed while it was being prepared")
        index = b"".join(os.fsencode(text) + b"\0" for line in lines + more for text in line)
        (entry.folder / "index").write_bytes(xxhash.xxh64_hexdigest(index).encode() + index)
        entry.publish(record | described, paths, cache.entries / entry.folder.name)
        prune(cache, size_limit())


def _has_entry(cache: Cache, key: str, fingerprints: Sequence[Line]) -> bool:
    """Whether there is a sound entry for these files. Those for earlier contents are retired."""
    found = False
    for entry in cache.find(key):
        with closing(entry):
            if entry.content["fingerprints"] != [*map(list, fingerprints)]:
                retire(entry.folder)
            else:
                found |= entry.is_sound(threads=1)
    return found


def _export(
    model: Path | bytes, options: Options, cache: Cache, folder: Path
) -> tuple[list[Line], dict[str, Any]]:
    """Fill the entry's folder. Return the lines of its index, and what `cache list` shows."""
    linux = system_named("linux")
    system = linux._replace(link_flags=(*linux.link_flags, "-DKILN_IN_CACHE"))
    cpus = resolve_cpus([resolve_cpu(options.cpu).name], linux)
    recipe = ExportSpec("model", system, cpus, options, cache.root, may_prepare=True)
    source, paths = source_of(model, cache), recipe.paths(folder)
    with ExitStack() as on_refusal:
        for path in paths:
            on_refusal.callback(path.unlink, missing_ok=True)
        [report] = write_export(model, source.path(), recipe, folder, lambda _: None)
        if report.check.status != "passed":
            raise CheckError(f"it could not be checked against its source: {report.check.reason}")
        on_refusal.pop_all()
    write_files(source.files, folder / "source")
    copies = [
        f"source/{local_name(name)}" for name in dict.fromkeys([source.name, *source.files.names])
    ]
    lines = [(f"H{_hash(path)}", path.name) for path in (paths.library, paths.onnx)]
    lines += [(f"O{_hash(folder / name)}", name) for name in copies]
    if b"ZipMap" in paths.onnx.read_bytes():
        lines.append(("M", ""))
    shown = {"target": "library", "precision": report.precision, "check": vars(report.check)}
    manifest = {"report": shown, "facts": {"cpu_name": cpus[0].name}}
    return lines, {"source": source.digest, "manifest": manifest}


def _fingerprints(paths: Sequence[Path]) -> Iterator[Line]:
    """What shows that each file is unchanged: its stamp or, if that cannot, its hash."""
    for path in paths:
        stamp = stamp_of(path)
        if not is_reliable(stamp):
            time.sleep(min(max(stamp[-1] / 1e9 + _LONGEST_TICK - time.time(), 0), _LONGEST_TICK))
        if is_reliable(stamp):
            yield f"S{':'.join(map(str, stamp))}", str(path)
        else:
            yield f"H{_hash(path)}", str(path)


def _hash(path: Path) -> str:
    return xxhash.xxh64_hexdigest(map_file(path))
