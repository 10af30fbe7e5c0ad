"""The fallback policy: what an `InferenceSession` runs on onnxkiln, and what on ONNX Runtime.

What only ONNX Runtime can do goes to its own session, which is opened when it is first needed.
That holds for a whole model and for a single run. The rest depends on one fact:

- A program under `patch` does not know about onnxkiln. It must not see a warning, a failure or an
  ignored option, so ONNX Runtime also takes whatever onnxkiln fails at.
- A program that chose onnxkiln is told about those, by a warning or an error.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from onnxkiln.base.errors import Cancelled, InputError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.notices import inform, warn
from onnxkiln.base.ort import runtime
from onnxkiln.compat.arguments import Arguments
from onnxkiln.compat.errors import (
    OnlyOnnxRuntimeCan,
    is_from_onnx_runtime,
    joined,
    joining,
    with_likely_classes,
)
from onnxkiln.compat.unnamed_axes import load_with_unnamed_axes
from onnxkiln.engine.ort import OrtRunner
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.lookup.caching import pinned
from onnxkiln.runtime.lookup.origin import source_of
from onnxkiln.runtime.lookup.source import Source
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.store.cache import Cache
from onnxkiln.targets.ort.providers import accelerators, traits

T = TypeVar("T")

_AS_IN_OPTIONS = 0  # The number of threads of ONNX Runtime's session.


class Engines:
    """The sessions behind one `InferenceSession`.

    `given_options` are the program's own SessionOptions, which may hold more than our copy. With
    `must_start`, a provider that fails is an error.
    """

    ours: Session | None = None  # None if ONNX Runtime runs the whole model.
    reason: str | None = None  # Why it does.
    unnamed: Session | None = None
    runs_handed_over = 0  # Runs that went to ONNX Runtime although `ours` holds the model.

    def __init__(
        self, arguments: Arguments, given_options: Any, *, must_start: bool, require_device: bool
    ) -> None:
        self._arguments, self._is_patched = arguments, arguments.patch_options is not None
        self._lock = threading.Lock()
        self._model = model = _ModelFiles(arguments)
        # The program may hold bindings of this session, so a fork goes on using it.
        self._original = OrtRunner(
            lambda *_: arguments.open_original(model.readable(), model.options, must_start),
            reopens=False,
        )
        if must_start and any(map(_is_unknown, self._accelerators())):
            with joining(InputError):  # ONNX Runtime knows which ones the program has registered.
                arguments.open_original(model.readable(), None, must_start)
        try:
            self.reason = self._obstacle() or self._load(require_device)
        except Exception as error:
            if not self._is_patched or isinstance(error, Cancelled):
                raise
            self.reason = str(error) or type(error).__name__
        if self.ours is None:
            model.options = given_options
            with joining(ModelError):
                self.original()

    def original(self) -> Any:
        """ONNX Runtime's own session."""
        return self._original.session(_AS_IN_OPTIONS)

    def attempt(self, ours: Callable[[], T], theirs: Callable[[Any], T]) -> T:
        """Call `ours` or, if that cannot serve, `theirs` with ONNX Runtime's own session."""
        failure: KilnError | None = None
        if self.ours is not None:
            try:
                return ours()
            except OnlyOnnxRuntimeCan:
                pass
            except KilnError as error:
                if not self._is_patched or isinstance(error, Cancelled):
                    raise with_likely_classes(error) from None
                failure = error
            except Exception:
                if not self._is_patched:
                    raise
        try:
            original = self.original()
        except KilnError as error:
            raise with_likely_classes(failure or error) from None
        with joining(failure or InputError):
            answer = theirs(original)
        self.runs_handed_over += self.ours is not None
        return answer

    def with_unnamed_axes(self) -> Session:
        """The model prepared again, for inputs whose axes share a name and differ in size."""
        assert self.ours is not None
        with self._lock:
            if self.unnamed is None:
                options = self._arguments.load_options
                wait = not self._is_patched or options["wait"]
                if self.runs_handed_over and not wait:
                    raise OnlyOnnxRuntimeCan  # Loading may have failed before, and it is costly.
                self.unnamed = load_with_unnamed_axes(
                    self.ours, self._model.readable, options | {"wait": wait}
                )
            return self.unnamed

    def close(self) -> None:
        for session in filter(None, (self.ours, self.unnamed)):
            session.close()

    @property
    def _may_leave(self) -> bool:
        """Whether ONNX Runtime may run the whole model."""
        target = self._arguments.keywords.get("target", "auto")
        return self._is_patched or target in ("auto", "ort")

    def _accelerators(self) -> list[str]:
        return [name for name, _ in accelerators(self._arguments.paired_providers)]

    def _obstacle(self) -> str | None:
        """What in the arguments needs ONNX Runtime itself, if anything does."""
        arguments, settings = self._arguments, self._arguments.settings
        if self._may_leave and _is_in_ort_format(arguments.model):
            return "the model is in ONNX Runtime's own format"
        if hints := settings.memory_hints:
            inform(f"onnxkiln plans memory itself, and ignores {', '.join(hints)}")
        unhonoured = list(settings.unhonoured(arguments.keywords))
        if self._is_patched:
            if names := ", ".join({each.name: 0 for each in unhonoured if not each.is_tuning}):
                return f"only ONNX Runtime can honour {names}"
            return self._obstacle_to_patching()
        names = ", ".join(each.name for each in unhonoured)
        if needed := ", ".join(each.name for each in unhonoured if each.is_needed):
            if not self._may_leave:
                raise UnsupportedError(
                    f"only ONNX Runtime can honour {needed}. Leave out target=, and it will."
                )
            warn(f"only ONNX Runtime can honour these options, so it runs the model: {names}")
            return f"only ONNX Runtime can honour {names}"
        if names:
            warn(f"onnxkiln cannot honour these options, and ignores them: {names}")
        return None

    def _obstacle_to_patching(self) -> str | None:
        """onnxkiln takes more kinds of models, and treats providers differently."""
        ort, arguments = runtime(), self._arguments
        if not isinstance(arguments.model, str | bytes):
            return "the model is neither a path nor bytes"
        available = ort.get_available_providers()
        for name in self._accelerators():
            if name in available or name not in ort.get_all_providers():
                return f"the program asks for {name}"
        # This raises and warns as the program is used to.
        check = ort.capi.onnxruntime_inference_collection.check_and_normalize_provider_args
        check(arguments.providers, arguments.provider_options, available)
        return None

    def _load(self, require_device: bool) -> str | None:
        """Set `ours`, or return the reason to leave the model to ONNX Runtime."""
        options = self._arguments.load_options
        if not self._is_patched:
            options["providers"] = accelerators(self._arguments.paired_providers) or None
            if require_device:
                options.setdefault("require_device", True)
        try:
            session = load(self._arguments.model, **options)
        except (ModelError, UnsupportedError) as error:
            if self._is_patched:
                raise
            return self._reason_for(error, may_leave=self._may_leave and not options["providers"])
        try:
            with executor_of(session).handle as loaded:
                self._model.keep_to(loaded.prepared.source(), pin=self._is_patched)
        except BaseException:
            session.close()
            raise
        self.ours = session
        return None

    def _reason_for(self, error: KilnError, *, may_leave: bool) -> str:
        """Raise the error of `load`, unless the cause is a file that only ONNX Runtime reads."""
        from onnxkiln.preparation.supervisor import Unreadable

        try:
            self.original()
        except Exception as theirs:
            raise (joined(error, theirs) if is_from_onnx_runtime(theirs) else error) from None
        if not (may_leave and isinstance(error, Unreadable)):
            raise error
        warn(f"only ONNX Runtime can read the model, so it runs it: {error}")
        return str(error)


class _ModelFiles:
    """The model that ONNX Runtime's session opens. It is never other content than ours holds."""

    options: Any = None

    def __init__(self, arguments: Arguments) -> None:
        self._model = arguments.model
        self._cache_dir = (arguments.patch_options or arguments.keywords).get("cache_dir")
        self._source: Source | None = None

    def keep_to(self, source: Source, *, pin: bool) -> None:
        """With `pin`, the cache keeps a snapshot. Otherwise opening fails if the files change."""
        if isinstance(self._model, str):
            self._source = pinned(source, Cache(self._cache_dir)) if pin else source

    def readable(self) -> Any:
        """The model in a form that ONNX Runtime takes."""
        model = self._model
        if self._source is None:
            only_we_read = isinstance(model, str) and (
                model.startswith("hf://") or model.lower().endswith(".kiln")
            )
            if not only_we_read:
                return model
            self._source = source_of(model)
        self._source = pinned(self._source, Cache(self._cache_dir))
        return str(self._source.path())


def _is_unknown(provider: str) -> bool:
    return not traits(provider).plugin and provider not in runtime().get_all_providers()


def _is_in_ort_format(model: Any) -> bool:
    """An .ort file is a FlatBuffer, whose identifier follows its first four bytes."""
    if isinstance(model, str) and os.path.isfile(model):  # noqa: PTH113 - never raises
        with suppress(OSError), Path(model).open("rb") as file:
            model = file.read(8)
    return isinstance(model, bytes) and model[4:8] == b"ORTM"
