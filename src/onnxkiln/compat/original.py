"""ONNX Runtime's own session for a stand-in's arguments. It takes whatever we cannot honour."""

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxkiln.base.errors import ModelError
from onnxkiln.base.ort import session_class
from onnxkiln.compat.session_options import Providers, Settings
from onnxkiln.runtime.lookup.origin import source_of


class Original:
    """Opened at first need, since it costs the time and memory that we are there to save."""

    def __init__(
        self,
        model: Any,
        settings: Settings,
        providers: Providers | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
        keywords: Mapping[str, Any],
    ) -> None:
        self._model, self._settings, self._keywords = model, settings, keywords
        self._providers = providers, provider_options
        self._stamp = _stamp(model)
        self._session: Any = None
        self._lock = threading.Lock()

    def open(self, options: Any = None) -> Any:
        """`options` are the caller's own SessionOptions, which may hold more than our copy."""
        with self._lock:
            if self._session is None:
                if options is None:
                    options = self._settings.rebuilt()
                self._session = session_class()(
                    self._readable_model(), options, *self._providers, **self._keywords
                )
            return self._session

    def require_unchanged(self) -> None:
        if _stamp(self._model) != self._stamp:
            raise ModelError(f"{self._model} has changed or gone since it was loaded")

    def _readable_model(self) -> Any:
        self.require_unchanged()
        name = self._model if isinstance(self._model, str) else ""
        if name.startswith("hf://") or name.lower().endswith(".kiln"):
            self._source = source_of(name)  # Its file lasts as long as it does.
            return self._source.path()
        return self._model


def _stamp(model: Any) -> tuple[int, int] | None:
    if not (isinstance(model, str) and os.path.isfile(model)):  # noqa: PTH113 - never raises
        return None
    status = Path(model).stat()
    return status.st_size, status.st_mtime_ns
