"""From what the user names to a prepared model: which targets to try, and where to look."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from onnxkiln.base.cpu import resolve_cpu, usable_cores
from onnxkiln.base.errors import DeviceError, ModelError
from onnxkiln.base.notices import inform, warn
from onnxkiln.base.options import Options
from onnxkiln.base.runner import Watch
from onnxkiln.runtime.lookup.caching import Prepared, Query, entry_key, find, pinned, prepare
from onnxkiln.runtime.lookup.source import Model, Source, identify, require_file, require_whole
from onnxkiln.store.cache import Cache
from onnxkiln.store.files import OpenFile
from onnxkiln.targets.target import target_named

if TYPE_CHECKING:
    from onnxkiln.runtime.lookup.kiln import Kiln

T = TypeVar("T")


class Origin:
    """A model, the options to prepare it with, and the cache to keep it in.

    Up to `threads` threads verify what is found, by default one for each core.
    """

    def __init__(
        self, model: "Model | Source", options: Options, cache: Cache, threads: int | None = None
    ) -> None:
        self.cache, self._threads = cache, threads or usable_cores()
        self.fallback: str | None = None  # Why the device was given up, if it was.
        name = options.cpu or os.environ.get("ONNXKILN_CPU")
        self.named_cpu = resolve_cpu(name) if name else None
        self._found = model if isinstance(model, Source) else _resolve(model, cache, self._threads)
        self.digest = self._found.digest
        self._choose(
            options if isinstance(self._found, Source) else self._found.options_under(options)
        )

    def find(self, *, exact: bool = False) -> Prepared | None:
        """Give the prepared model from the .kiln file or the cache, if either holds it."""
        if not isinstance(self._found, Source):
            mismatch = self._found.mismatch(self.options)
            if mismatch is None and not exact:
                return self._found.prepared()
            inform(f"using the source model inside {self._found.label}: {mismatch or 'as asked'}")
        return find(self.cache, self.query(exact=exact))

    def obtain(
        self,
        watch: Watch,
        *,
        may_prepare: bool = True,
        exact: bool = False,
        persistent: bool = False,
    ) -> Prepared:
        """Give the prepared model, preparing it if need be."""
        exact = exact or (self.named_cpu is not None and may_prepare)
        if found := self.find(exact=exact):
            return found
        from onnxkiln.preparation.interpreter import obstacle_to_preparing

        obstacle = obstacle_to_preparing() if may_prepare else "prepare=False forbids preparing it"
        if obstacle is None:
            return prepare(self.cache, self.query(exact=exact), watch, persistent=persistent)
        if may_prepare and exact and (found := self.find()):
            return found
        from onnxkiln.runtime.lookup.listing import describe_miss

        problem = describe_miss(self.cache, self.query(exact=exact), obstacle)
        if not isinstance(self._found, Source) and (why := self._found.mismatch(self.options)):
            problem = f"{self._found.label} cannot be used as it is: {why}. {problem}"
        raise ModelError(problem)

    def query(self, *, exact: bool = False) -> Query:
        source = self._found if isinstance(self._found, Source) else self._found.source()
        return Query(source, self.options, self._targets, exact, self._threads)

    def pin(self) -> Source:
        """From now on use a copy of the source, since the user may write over the files."""
        source = pinned(self.query().source, self.cache, self._threads)
        if isinstance(self._found, Source):
            self._found = source
        return source

    def on_device_or_cpu(self, attempt: Callable[[], T]) -> T:
        """Call `attempt`, and again without the device if that fails and is only preferred."""
        try:
            return attempt()
        except DeviceError as error:
            on_cpu = not self.options.providers and self.options.target != "webgpu"
            if on_cpu or target_named(self._targets[0]).requires_device(self.options):
                raise
            self._choose(dataclasses.replace(self.options, target="ort", providers=()))
            self.fallback = str(error)
        warn(f"falling back to the CPU: {self.fallback}")
        return attempt()

    def _choose(self, options: Options) -> None:
        self.options, self._targets = options, [options.target]
        if options.target == "auto":
            self._targets = ["ort"] if options.providers else ["native", "ort"]
        # Equal for two origins that can share one loaded model.
        key = entry_key(self.digest, options, self._targets)
        self.identity = key, self.named_cpu, self.cache.root, bool(options.require_device)


def source_of(model: Model, cache: Cache | None = None) -> Source:
    """Give the ONNX model behind anything that `load` takes, a .kiln file included."""
    found = _resolve(model, cache or Cache(), threads=1)
    source = found if isinstance(found, Source) else found.source()
    require_whole(source)
    return source


def paths_of(model: Model, cache: Cache | None = None) -> tuple[Path, ...]:
    """The files on disk that hold a model: an .onnx file and its external data, or a .kiln file."""
    if not isinstance(model, str | os.PathLike):
        return ()
    if _is_local_kiln(os.fspath(model)):
        return (Path(model).absolute(),)
    return identify(model, (cache or Cache()).stat_cache).paths


def _is_local_kiln(named: str) -> bool:
    return named.lower().endswith(".kiln") and not named.startswith("hf://")


def _resolve(model: Model, cache: Cache, threads: int) -> "Source | Kiln":
    label = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    data: memoryview | OpenFile
    try:
        if is_local := _is_local_kiln(label):
            require_file(Path(label), label)
            data = OpenFile(Path(label).absolute())
        else:
            source = identify(model, cache.stat_cache)
            if not source.is_kiln:
                return source
            label = source.label
            data = OpenFile(source.path()) if source.paths else source.files.view(source.name)
        from onnxkiln.runtime.lookup.kiln import Kiln

        return Kiln(data, label, cache, threads, runs_code=is_local)
    except OSError as error:
        raise ModelError(f"cannot read {label}: {error.strerror}") from error
