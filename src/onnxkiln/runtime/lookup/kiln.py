"""A .kiln file: a source model, its options, and what preparing made of them.

Every release can read the source and the options. The rest is for the release that wrote it, and
is used only if the user named the file by a local path, since it holds executable code.
"""

import dataclasses
from pathlib import Path

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.options import Options, decode_options, encode_options
from onnxkiln.runtime.lookup.caching import Prepared, options_digest
from onnxkiln.runtime.lookup.source import Source
from onnxkiln.store.archive import Archive, write_archive
from onnxkiln.store.digests import StatCache
from onnxkiln.store.files import BufferFiles, Container
from onnxkiln.store.release import code_digest, other_release
from onnxkiln.targets.manifest import decode_manifest, encode_manifest
from onnxkiln.targets.target import facts_here, takes_providers, target_named

_ALWAYS_HASHED = 2**21  # Hashing a smaller file is faster than looking it up in the stat cache.


class Kiln:
    """`file` is None unless the user named it by a local path."""

    def __init__(
        self, data: memoryview, label: str, file: Container | None, stat_cache: StatCache
    ) -> None:
        self._archive = archive = Archive(data, label)
        self.label, self._file = label, file
        self._stat_cache = stat_cache if len(data) > _ALWAYS_HASHED else StatCache(None)
        self.digest = archive.digest
        archive.verify("options")
        try:
            self._name: str = archive.content["model"]
            archive.files("source").view(self._name)
            values = archive.files("options").view("samples")
            self._options = decode_options(archive.content["options"], bytes(values))
        except (InputError, ValueError, TypeError, LookupError, OverflowError) as error:
            raise archive.damaged(f"its index makes no sense ({error})") from None

    def options_under(self, given: Options) -> Options:
        """Give the stored options, except where the user has chosen otherwise."""
        stored = self._options
        if self._file is None or not takes_providers(given.target):
            # A provider's options can name libraries to load.
            stored = dataclasses.replace(stored, providers=())
        if given.providers and not takes_providers(stored.target):
            stored = dataclasses.replace(stored, target="auto")
        defaults = vars(Options())
        chosen = {name: value for name, value in vars(given).items() if value != defaults[name]}
        return dataclasses.replace(stored, **chosen)

    def source(self) -> Source:
        self._verify("source")
        digest = self._archive.digest_of_part("source")
        return Source(self.label, digest, self._archive.files("source"), self._name)

    def mismatch(self, options: Options) -> str | None:
        """Say why the stored code cannot be used, if it cannot."""
        stored = self._archive.content.get("prepared")
        if self._file is None:
            return "stored code runs only from a local path that ends in .kiln"
        if not isinstance(stored, dict) or stored.get("code") != code_digest():
            return f"it was written by {other_release()}"
        name = stored["manifest"]["report"]["target"]
        same_options = options_digest(options) == options_digest(self._options)
        if not same_options or options.target not in (name, self._options.target):
            return "it was prepared with other options"
        if stored["manifest"]["report"]["delegated"] and options.target != "auto":
            return "some of its steps call ONNX Runtime"
        if not target_named(name).fits(stored["manifest"]["facts"], facts_here(name, options)):
            return "it was prepared for another CPU, device or library version"
        return None

    def prepared(self) -> Prepared:
        """Give what is stored, where it lies. Only for a file with no `mismatch`."""
        self._verify("prepared")
        manifest = decode_manifest(self._archive.content["prepared"]["manifest"])
        return Prepared(
            manifest, self._archive.files("prepared", self._file), self.digest, self.source
        )

    def _verify(self, part: str) -> None:
        if self._file is not None and self._file.is_unchanged():
            topic = f"{part} is sound"
            self._stat_cache.get(self._file.path, topic, lambda: self._archive.verify(part))
        else:
            self._archive.verify(part)


def write_kiln(path: Path, prepared: Prepared, options: Options) -> None:
    source = prepared.source()
    # These two describe the place of loading, not the model.
    fields, sample_values = encode_options(
        dataclasses.replace(options, cpu=None, require_device=None)
    )
    content = {
        "model": source.name,
        "options": fields,
        "prepared": {"code": code_digest(), "manifest": encode_manifest(prepared.manifest)},
    }
    parts = {
        "prepared": prepared.files,
        "options": BufferFiles({"samples": memoryview(sample_values)}),
        "source": source.files,
    }
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_archive(path, content, parts)
    except OSError as error:
        raise KilnError(f"cannot write {path}: {error.strerror}") from error
