"""ONNX Runtime's own session for a stand-in's arguments. It takes whatever we cannot honour."""

import os
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxkiln.base.errors import ModelError
from onnxkiln.base.ort import session_class
from onnxkiln.compat.session_options import HonouredOptions, Providers
from onnxkiln.runtime.lookup.origin import source_of
from onnxkiln.store.files import MappedFiles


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
        self._stamp = _stamp(model)
        self._held: MappedFiles | None = None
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

    def hold_file(self) -> None:
        """A program may delete its model once it is loaded. Windows would then refuse to."""
        if self._stamp is not None and sys.platform != "win32":
            path = Path(self._model)
            self._held = MappedFiles(path.parent, [path.name])

    def readable_model(self) -> Any:
        """The model as it was when the stand-in was made, in a form that ONNX Runtime takes."""
        model = self._model
        if self._held is not None and not self._held.is_at_home():
            model = str(self._held.folder() / Path(model).name)
        elif _stamp(model) != self._stamp:
            raise ModelError(f"{model} has changed or gone since it was loaded")
        if isinstance(model, str) and (
            model.startswith("hf://") or model.lower().endswith(".kiln")
        ):
            self._source = source_of(model)  # Kept, since its temporary file goes with it.
            return str(self._source.path())
        return model


def is_in_ort_format(model: Any) -> bool:
    """An .ort file is a FlatBuffer, whose identifier follows its first four bytes."""
    if _stamp(model) is not None:
        with suppress(OSError), Path(model).open("rb") as file:
            model = file.read(8)
    return isinstance(model, bytes) and model[4:8] == b"ORTM"


def _stamp(model: Any) -> tuple[int, int] | None:
    if not (isinstance(model, str) and os.path.isfile(model)):  # noqa: PTH113 - never raises
        return None
    status = Path(model).stat()
    return status.st_size, status.st_mtime_ns
