"""A .kiln file: a source model, its options, and what preparing made of them.

Every release can read the source and the options. The rest is for the release that wrote it, and
is used only if the user named the file by a local path, since it holds executable code.

The user may write over the file at any time, so it is never mapped. Sessions use snapshots of it.
"""

import dataclasses
import functools
from contextlib import suppress
from pathlib import Path

from onnxkiln.base.access import admit, readers_of
from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.base.options import Options, decode_options, encode_options
from onnxkiln.runtime.lookup.caching import Prepared, options_digest
from onnxkiln.runtime.lookup.source import Source, has_changed
from onnxkiln.store.archive import Archive, write_archive
from onnxkiln.store.cache import Cache
from onnxkiln.store.files import OpenFile
from onnxkiln.store.release import code_digest, other_release
from onnxkiln.store.snapshots import Original, Snapshot
from onnxkiln.targets.manifest import decode_manifest, encode_manifest
from onnxkiln.targets.target import facts_here, takes_providers, target_named


class Kiln:
    """`runs_code` says that the user named the file by a local path."""

    def __init__(
        self,
        data: memoryview | OpenFile,
        label: str,
        cache: Cache,
        threads: int,
        *,
        runs_code: bool,
    ) -> None:
        self._archive = archive = Archive(data, label)
        self.label, self.digest = label, archive.digest
        self._cache, self._threads, self._runs_code = cache, threads, runs_code
        self._paths: tuple[Path, ...] = (data.path,) if isinstance(data, OpenFile) else ()
        self._source: Source | None = None
        try:
            self._name: str = archive.content["model"]
            archive.names("source").index(self._name)
            # Version 1 holds the samples, and version 2 what was decided from them.
            values = (
                b"".join(archive.read("options", "samples")) if archive.names("options") else b""
            )
            fields = {**archive.content["options"], "formats": archive.content.get("formats")}
            self._options = decode_options(fields, values)
        except (InputError, ValueError, TypeError, LookupError, OverflowError) as error:
            raise archive.damaged(f"its index makes no sense ({error})") from None

    def options_under(self, given: Options) -> Options:
        """Give the stored options, except where the user has chosen otherwise."""
        stored = self._options
        if not self._runs_code or not takes_providers(given.target):
            # A provider's options can name libraries to load.
            stored = dataclasses.replace(stored, providers=())
        if given.providers and not takes_providers(stored.target):
            stored = dataclasses.replace(stored, target="auto")
        defaults = vars(Options())
        chosen = {name: value for name, value in vars(given).items() if value != defaults[name]}
        options = dataclasses.replace(stored, **chosen)
        # The formats were decided for this precision and tolerance, and new samples decide anew.
        asks_the_same = (options.precision, options.tolerance) == (
            stored.precision,
            stored.tolerance,
        )
        if options.samples or not asks_the_same:
            options = dataclasses.replace(options, formats=None)
        return options

    def source(self) -> Source:
        """The source model. From a file, it is not read before someone needs it."""
        if self._source is None:
            files = self._snapshot("source") if self._paths else self._archive.files("source")
            digest = self._archive.digest_of_part("source")
            self._source = Source(self.label, digest, files, self._name, paths=self._paths)
        return self._source

    def mismatch(self, options: Options) -> str | None:
        """Say why the stored code cannot be used, if it cannot."""
        stored = self._archive.content.get("prepared")
        if not self._runs_code:
            return "stored code runs only from a local path that ends in .kiln"
        if not isinstance(stored, dict) or stored.get("code") != code_digest():
            return f"it was written by {other_release()}"
        name = stored["manifest"]["report"]["target"]
        same_options = options_digest(options) in (options_digest(self._options), stored["options"])
        if not same_options or options.target not in (name, self._options.target):
            return "it was prepared with other options"
        if stored["manifest"]["report"]["delegated"] and options.target != "auto":
            return "some of its steps call ONNX Runtime"
        if not target_named(name).fits(stored["manifest"]["facts"], facts_here(name, options)):
            return "it was prepared for another CPU, device or library version"
        return None

    def prepared(self) -> Prepared:
        """Give what is stored, as a snapshot. Only for a file with no `mismatch`."""
        if self._cache.obstacle() is None:
            # An earlier snapshot would hide that the file has been damaged since.
            verify = functools.partial(self._archive.verify, "prepared")
            with suppress(OSError):  # It may have been deleted since it was opened.
                self._cache.stat_cache.get(self._paths[0], "prepared is sound", verify)
        snapshot = self._snapshot("prepared")
        snapshot.verify()
        manifest = decode_manifest(self._archive.content["prepared"]["manifest"])
        return Prepared(manifest, snapshot, self.digest, self.source, snapshot.close)

    def _snapshot(self, part: str) -> Snapshot:
        archive = self._archive
        original = Original(
            names=archive.names(part),
            digest=archive.digest_of_part(part),
            read=functools.partial(archive.read, part),
            paths=self._paths,
            source_digest=archive.digest_of_part("source"),
        )
        return Snapshot(self._cache, original, self._threads)


def write_kiln(path: Path, prepared: Prepared, options: Options, cache: Cache) -> None:
    from onnxkiln.base.writing import draft

    source = prepared.source()
    fields, _ = encode_options(options)
    # The last two describe the place of loading, not the model.
    for name in ("samples", "formats", "cpu", "require_device"):
        del fields[name]
    content = {
        "model": source.name,
        "options": fields,
        "formats": prepared.manifest.formats,
        "prepared": {
            "code": code_digest(),
            "options": options_digest(options),  # A load that gives the samples again fits too.
            "manifest": encode_manifest(prepared.manifest),
        },
    }
    parts = {"prepared": prepared.files, "source": source.files}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # A .kiln file may replace the one that it is made from, which it holds in full.
        in_place = source.paths[0] if isinstance(source.files, Snapshot) else None
        with draft(path, source.paths, in_place=in_place) as file:
            write_archive(file, content, parts)
            if has_changed(source, cache.stat_cache):
                raise ModelError(f"{source.label} changed while {path} was being written")
            admit(file, readers_of(source.paths, path))
    except OSError as error:
        raise KilnError(f"cannot write {path}: {error.strerror}") from error
