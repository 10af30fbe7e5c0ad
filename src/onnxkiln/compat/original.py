"""ONNX Runtime's own session for a stand-in's arguments. It takes whatever we cannot honour."""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxkiln.base.ort import session_class
from onnxkiln.compat.session_options import HonouredOptions, Providers
from onnxkiln.runtime.lookup.caching import pinned
from onnxkiln.runtime.lookup.origin import source_of
from onnxkiln.runtime.lookup.source import Source
from onnxkiln.store.cache import Cache


class Original:
    """Opened at first need, since it costs the time and memory that we are there to save."""

    def __init__(
        self,
        model: Any,
        settings: HonouredOptions,
        providers: Providers | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
        keywords: Mapping[str, Any],
    ) -> None:
        self._model, self._settings, self._keywords = model, settings, keywords
        self._providers = providers, provider_options
        self._source: Source | None = None
        self._cache_dir: str | None = None
        self._session: Any = None
        self._lock = threading.Lock()

    def open(self, options: Any = None) -> Any:
        """`options` are the caller's own SessionOptions, which may hold more than our copy."""
        with self._lock:
            if self._session is None:
                if options is None:
                    options = self._settings.rebuilt()
                self._session = session_class()(
                    self.readable_model(), options, *self._providers, **self._keywords
                )
            return self._session

    def stand_for(self, source: Source, cache_dir: str | None, *, pin: bool) -> None:
        """Open no other content than this, which our own session has loaded.

        With `pin`, a snapshot keeps it. Otherwise opening fails once the files have changed.
        """
        if isinstance(self._model, str):
            self._source = pinned(source, Cache(cache_dir)) if pin else source
            self._cache_dir = cache_dir

    def readable_model(self) -> Any:
        """The model in a form that ONNX Runtime takes."""
        model = self._model
        if self._source is None:
            is_ours = isinstance(model, str) and (
                model.startswith("hf://") or model.lower().endswith(".kiln")
            )
            if not is_ours:
                return model
            self._source = source_of(model)
        self._source = pinned(self._source, Cache(self._cache_dir))
        return str(self._source.path())


def is_in_ort_format(model: Any) -> bool:
    """An .ort file is a FlatBuffer, whose identifier follows its first four bytes."""
    if isinstance(model, str) and os.path.isfile(model):  # noqa: PTH113 - never raises
        with suppress(OSError), Path(model).open("rb") as file:
            model = file.read(8)
    return isinstance(model, bytes) and model[4:8] == b"ORTM"
