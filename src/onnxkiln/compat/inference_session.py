"""A stand-in for `onnxruntime.InferenceSession`, as lenient about inputs as that is.

What only ONNX Runtime can do goes to a session of its own, which is opened at first need.
"""

import functools
import os
import sys
import threading
import weakref
from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from onnxkiln.base.errors import InputError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.formats import Precision
from onnxkiln.base.notices import inform, warn
from onnxkiln.base.options import Options
from onnxkiln.base.ort import CPU, runtime, session_class
from onnxkiln.base.report import Check, Report
from onnxkiln.base.signature import SizesDisagree
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.base.system import after_fork
from onnxkiln.compat import feeds, io_binding
from onnxkiln.compat.errors import (
    OnlyOnnxRuntimeCan,
    is_from_onnx_runtime,
    joined,
    joining,
    with_likely_classes,
)
from onnxkiln.compat.import_hook import when_imported
from onnxkiln.compat.node_args import NodeArg, axis_names, described
from onnxkiln.compat.original import Original, is_in_ort_format
from onnxkiln.compat.session_options import (
    HonouredOptions,
    Providers,
    has_adapters,
    paired,
)
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.opening import open_variant
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.store.cache import Cache
from onnxkiln.targets.ort.providers import accelerators, traits

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")

LOAD_OPTIONS = frozenset(load.__kwdefaults__ or ())

# A session of ONNX Runtime's class that `patch` has taken over holds its stand-in under this name.
STAND_IN = "_onnxkiln_stand_in"

# Private attributes of ONNX Runtime's class that libraries read, and the methods that give them.
_PRIVATE_GETTERS = {
    "_inputs_meta": "get_inputs",
    "_model_meta": "get_modelmeta",
    "_outputs_meta": "get_outputs",
    "_overridable_initializers": "get_overridable_initializers",
    "_provider_options": "get_provider_options",
    "_providers": "get_providers",
    "_sess_options": "get_session_options",
}
_PRIVATE_OF_ORIGINAL = frozenset(
    {
        "_fallback_providers",
        "_input_epdevices",
        "_input_meminfos",
        "_output_meminfos",
        "_profiling_start_time_ns",
        "_read_config_from_model",
        "_sess",
    }
)


class _CountsPatchedSessions(ABCMeta):
    def __instancecheck__(cls, instance: Any) -> bool:
        stand_in = getattr(instance, "__dict__", {}).get(STAND_IN, instance)
        return super().__instancecheck__(stand_in)


class InferenceSession(metaclass=_CountsPatchedSessions):
    """Takes the arguments of ONNX Runtime's class, and also the options of `onnxkiln.load`.

    Like that class it needs no closing. It can be pickled, and then loads its model again.
    """

    _session: Session | None  # None when ONNX Runtime's own session does everything.
    _original: Original
    _runs_handed_over = 0  # Runs that went to ONNX Runtime though we hold the model.

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        path = os.fsdecode(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_path, self._model_bytes = path, path_or_bytes if path is None else None
        self._model: Any = path_or_bytes if path is None else _absolute(path)
        self._sess_options_initial, self._settings = sess_options, HonouredOptions.of(sess_options)
        self._keywords = options
        self._enable_fallback = bool(int(options.get("enable_fallback", 1)))
        self._open(providers, provider_options)

    @property
    def target(self) -> str:
        """What runs the model: "native", "ort" or "webgpu"."""
        return self.report.target

    @property
    def report(self) -> Report:
        """The rewrites made and declined, the check, and why the model fell back if it did."""
        if self._session is not None:
            return self._session.report
        check = Check("not checked", reason="ONNX Runtime runs the model as it is")
        return Report("ort", Precision.F32, check, fallback=self._fallback)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Return the outputs as a list. Setting `run_options.terminate` cancels the run."""
        output_names = _listed(output_names)
        return self._attempt(
            lambda: self._run(output_names, input_feed, run_options),
            lambda original: original.run(output_names, input_feed, run_options),
        )

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Like `run`, but gives OrtValues."""
        arguments = _listed(output_names), input_dict_ort_values, run_options
        return self._attempt(
            lambda: list(map(io_binding.as_ort_value, self._run(*arguments))),
            lambda original: original.run_with_ort_values(*arguments),
        )

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error)`."""
        feed = dict(input_feed)
        if any(each.name not in feed for each in self.get_inputs()):
            self.run(output_names, feed, run_options)  # ONNX Runtime raises this fault at once.

        def work() -> None:
            try:
                outputs, failure = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, failure = [], str(error)
            try:
                callback(outputs, user_data, failure)
            except Exception as error:  # The executor would hide it.
                sys.excepthook(type(error), error, error.__traceback__)

        _executor().submit(work)

    def io_binding(self) -> Any:
        """An `onnxruntime.IOBinding`. Outputs that are bound to memory are written in place."""
        return runtime().IOBinding(self)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        def run(names: list[str], feed: dict[str, Any], out: dict[str, Array]) -> list[Any]:
            return self._run(names, feed, run_options, out)

        self._attempt(
            lambda: io_binding.run_bound(iobinding, self, run),
            lambda original: original.run_with_iobinding(
                io_binding.handed_over(iobinding), run_options
            ),
        )

    def get_inputs(self) -> list[NodeArg]:
        if self._session is None:
            return list(self._original.open().get_inputs())
        return self._described(self._session, filterfalse(_has_default, self._session.inputs))

    def get_outputs(self) -> list[NodeArg]:
        if self._session is None:
            return list(self._original.open().get_outputs())
        return self._described(self._session, self._session.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        if self._session is None:
            return list(self._original.open().get_overridable_initializers())
        return self._described(self._session, filter(_has_default, self._session.inputs))

    def get_modelmeta(self) -> Any:
        if self._session is None:
            return self._original.open().get_modelmeta()
        about = executor_of(self._session).interface.about
        return SimpleNamespace(**about, custom_metadata_map=self._session.metadata)

    def get_providers(self) -> list[str]:
        """The providers in use. The native engine counts as the CPU provider."""
        if self._session is None:
            return list(self._original.open().get_providers())
        return list(executor_of(self._session).manifest.details.get("providers", [CPU]))

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        if self._session is None:
            return dict(self._original.open().get_provider_options())
        given = dict(paired(*self._given_providers))
        return {name: dict(given.get(name, {})) for name in self.get_providers()}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again for other providers."""
        for name, _ in accelerators(paired(providers, provider_options)):
            if not traits(name).plugin and name not in runtime().get_all_providers():
                with joining(InputError):  # It takes any that a program has registered.
                    self._new_original(providers, provider_options, must_start=True).open()
        self._open(providers, provider_options, must_start=True)
        if self._enable_fallback:
            self.enable_fallback()

    def get_session_options(self) -> Any:
        if self._session is None:  # The model may have added to them.
            return self._original.open().get_session_options()
        return self._sess_options_initial or self._settings.rebuilt()

    def disable_fallback(self) -> None:
        """Keep a run whose provider fails from moving to the CPU. Ours never move."""
        self._enable_fallback = False
        if self._session is None:
            self._original.open().disable_fallback()

    def enable_fallback(self) -> None:
        self._enable_fallback = True
        if self._session is None:
            self._original.open().enable_fallback()

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty without `enable_profiling`."""
        return str(self._original.open().end_profiling()) if self._session is None else ""

    def __getattr__(self, name: str) -> Any:
        if name in _PRIVATE_GETTERS:
            return getattr(self, _PRIVATE_GETTERS[name])()
        if name in _PRIVATE_OF_ORIGINAL or (name[0] != "_" and hasattr(session_class(), name)):
            return getattr(self._original.open(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        if self._session is None and not self._settings.is_complete:
            raise TypeError("cannot pickle this session: its SessionOptions cannot be copied")
        opened = ("_session", "_original", "_held", "_close_held", "_sess_options_initial")
        return vars(self) | dict.fromkeys(opened)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(*self._given_providers)

    def _new_original(
        self,
        providers: Providers | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
        must_start: bool,
    ) -> Original:
        keywords = self._keywords | {"must_start": must_start}
        return Original(self._model, self._settings, providers, provider_options, keywords)

    def _open(
        self,
        providers: Providers | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
        must_start: bool = False,
    ) -> None:
        """Load the model. If that fails, the session stays as it was."""
        original = self._new_original(providers, provider_options, must_start)
        loaded = self._load(providers, provider_options, original)
        session = loaded if isinstance(loaded, Session) else None
        if session is None:
            with joining(ModelError):
                original.open(self._sess_options_initial)
        close_previous = vars(self).get("_close_held")
        self._session, self._original, self._held = session, original, _Held(session)
        self._fallback = None if session else str(loaded)
        self._given_providers, self._sizes = (providers, provider_options), self._settings.sizes
        self._axis_names = axis_names(self._model) if session else {}
        self._close_held = weakref.finalize(self, self._held.close)
        if close_previous:
            close_previous()

    def _load(
        self,
        providers: Providers | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
        original: Original,
    ) -> Session | str:
        """Our session, or the reason to leave the model to ONNX Runtime."""
        options = self._load_options()
        options["providers"] = accelerators(paired(providers, provider_options)) or None
        if not self._enable_fallback:
            options.setdefault("require_device", True)
        may_leave = options.get("target", "auto") in ("auto", "ort")
        if may_leave and is_in_ort_format(self._model):
            return "the model is in ONNX Runtime's own format"
        if hints := self._settings.memory_hints:
            inform(f"onnxkiln plans memory itself, and ignores {', '.join(hints)}")
        if unhonoured := list(self._settings.unhonoured(self._keywords)):
            names = ", ".join(each.name for each in unhonoured)
            if needed := ", ".join(each.name for each in unhonoured if each.is_needed):
                if not may_leave:
                    raise UnsupportedError(
                        f"only ONNX Runtime can honour {needed}. Leave out target=, and it will."
                    )
                warn(f"only ONNX Runtime can honour these options, so it runs the model: {names}")
                return f"only ONNX Runtime can honour {names}"
            warn(f"onnxkiln cannot honour these options, and ignores them: {names}")
        try:
            return self._load_for(original, options, pin=False)
        except (ModelError, UnsupportedError) as error:
            try:
                original.open()
            except Exception as theirs:
                if is_from_onnx_runtime(theirs):
                    raise joined(error, theirs) from None
                raise error from None
            from onnxkiln.preparation.supervisor import Unreadable

            if not may_leave or options["providers"] or not isinstance(error, Unreadable):
                raise
            warn(f"only ONNX Runtime can read the model, so it runs it: {error}")
            return str(error)

    def _load_for(self, original: Original, options: dict[str, Any], *, pin: bool) -> Session:
        """Load the model, and have ONNX Runtime's session be of the same content."""
        session = load(self._model, **options)
        try:
            with executor_of(session).handle as model:
                original.stand_for(model.prepared.source(), options.get("cache_dir"), pin=pin)
        except BaseException:
            session.close()
            raise
        return session

    def _attempt(self, ours: Callable[[], T], theirs: Callable[[Any], T]) -> T:
        """Call `ours` or, where that cannot serve, `theirs` with ONNX Runtime's own session."""
        failure: KilnError | None = None
        if self._session is not None:
            try:
                return ours()
            except OnlyOnnxRuntimeCan:
                pass
            except Exception as error:
                failure = self._failure_to_retry(error)
        try:
            original = self._original.open()
        except KilnError as error:
            raise with_likely_classes(failure or error) from None
        with joining(failure or InputError):
            answer = theirs(original)
        if self._session is not None:
            self._runs_handed_over += 1
        return answer

    def _failure_to_retry(self, error: Exception) -> KilnError | None:
        """Raise the error of a run, or return if ONNX Runtime is to try that run too."""
        if isinstance(error, KilnError):
            raise with_likely_classes(error) from None
        raise error

    def _run(
        self,
        output_names: Sequence[str] | None,
        feed: Mapping[str, Any],
        run_options: Any,
        out: Mapping[str, Array] | None = None,
    ) -> list[Any]:
        session = self._session
        if session is None or (
            run_options and has_adapters(run_options, any(map(_has_default, session.inputs)))
        ):
            raise OnlyOnnxRuntimeCan
        inputs, wanted = feeds.converted(session, feed, self._sizes), output_names or None
        cancel = run_options and SimpleNamespace(is_set=lambda: run_options.terminate)
        try:
            answer = session.run(inputs, wanted, out=out, cancel=cancel)
        except SizesDisagree:
            answer = self._with_unnamed_axes(session).run(inputs, wanted, out=out, cancel=cancel)
        except InputError as error:
            raise feeds.more_exactly(error, session, inputs, wanted) from None
        return [answer[name] for name in wanted or (spec.name for spec in session.outputs)]

    def _with_unnamed_axes(self, session: Session) -> Session:
        """Exporters give one name to axes that differ, and ONNX Runtime does not mind.

        Our kernels rely on the names, so such inputs go to the model prepared without them.
        """
        held = self._held
        with held.lock:
            if held.unnamed is None:
                held.unnamed = self._load_unnamed(session)
            return held.unnamed

    def _load_unnamed(self, session: Session) -> Session:
        from onnxkiln.preparation.interpreter import obstacle_to_preparing

        given = self._load_options()
        if not given.get("prepare", True) or obstacle_to_preparing():
            raise OnlyOnnxRuntimeCan
        cache = Cache(given.get("cache_dir"))
        source = self._original.readable_model()
        with executor_of(session).handle as model:
            return _load_with_unnamed_axes(source, model.options, session.threads, cache)

    def _load_options(self) -> dict[str, Any]:
        given = {name: self._keywords[name] for name in LOAD_OPTIONS & self._keywords.keys()}
        return {"threads": self._settings.threads, **given}

    def _described(self, session: Session, specs: Iterable[TensorSpec]) -> list[NodeArg]:
        types = executor_of(session).manifest.details.get("types", {})
        return [described(spec, types, self._axis_names, self._sizes) for spec in specs]


class _Held:
    """The sessions to close when their InferenceSession is collected."""

    def __init__(self, session: Session | None) -> None:
        self.named = session
        self.unnamed: Session | None = None
        self.lock = threading.Lock()

    def close(self) -> None:
        for session in filter(None, (self.named, self.unnamed)):
            session.close()


def _native_stand_in(session: object) -> InferenceSession | None:
    """The stand-in behind a session of either class, unless it leaves all to ONNX Runtime."""
    stand_in = getattr(session, "__dict__", {}).get(STAND_IN, session)
    return stand_in if isinstance(stand_in, InferenceSession) and stand_in._session else None


when_imported("onnxruntime", lambda _: io_binding.accept_stand_ins(_native_stand_in))


@functools.cache
def _executor() -> "Executor":
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(thread_name_prefix="onnxkiln-run-async")


after_fork(_executor.cache_clear)


def _listed(names: Sequence[str] | None) -> Sequence[str] | None:
    """ONNX Runtime takes any iterable, and a run may read it twice."""
    return list(names) if isinstance(names, Iterable) and not isinstance(names, str) else names


def _absolute(path: str) -> str:
    """The model may be opened again after the program has changed its folder."""
    return path if not path or path.startswith("hf://") else str(Path(path).absolute())


def _load_with_unnamed_axes(
    source: str | bytes, options: Options, threads: int, cache: Cache
) -> Session:
    """Load the model so that no two of its free sizes need agree."""
    import onnx_ir as ir

    from onnxkiln.graph.io.read import read_model
    from onnxkiln.graph.signature import pin_shapes

    model = read_model(Path(source) if isinstance(source, str) else source)
    pin_shapes(model, options.shapes)
    for value in (*model.graph.inputs, *model.graph.outputs):
        if value.shape is not None:
            value.shape = ir.Shape(
                [axis if isinstance(axis, int) else None for axis in value.shape]
            )
    return Session(open_variant(model, options, threads, cache), threads)


def _has_default(spec: TensorSpec) -> bool:
    return spec.optional and not (spec.dtype.hasobject and spec.shape is None)
