"""A prepared model, and the same model opened for running."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from onnxkiln.base.errors import ModelError
from onnxkiln.base.options import Options
from onnxkiln.runtime.lookup.source import Source, has_changed
from onnxkiln.store.digests import Notes
from onnxkiln.store.files import Files
from onnxkiln.targets.manifest import Manifest
from onnxkiln.targets.target import target_named


class Prepared(NamedTuple):
    """What preparing made, in the cache or in a .kiln file. It stays there until `release`."""

    manifest: Manifest
    files: Files
    place: str  # Tells one preparation from another.
    source: Callable[[], Source]
    release: Callable[[], None] = lambda: None
    discard: Callable[[], None] | None = None  # Makes way for a new one, if there can be one.


class LoadedModel:
    """An opened model. It takes over the duty to release what was prepared."""

    def __init__(self, prepared: Prepared, options: Options, threads: int) -> None:
        self.manifest, self.place, self.options = prepared.manifest, prepared.place, options
        target = target_named(self.manifest.report.target)
        self.runner = target.open_runner(prepared.files, self.manifest.details, options, threads)
        self._prepared = prepared

    @contextmanager
    def source(self) -> Iterator[Path]:
        """Lend the source model as a file, with its external data beside it."""
        source = self._prepared.source()
        if has_changed(source, Notes(None)):
            raise ModelError(f"{source.label} has changed or gone since it was loaded")
        yield source.path()

    def close(self) -> None:
        # Closed sessions may live on and refer to this object, so it must let go of the mappings.
        runner, release = self.runner, self._prepared.release
        del self.runner, self._prepared
        try:
            runner.close()
        finally:
            release()
