"""`onnxkiln.InferenceSession`: the methods and attributes of ONNX Runtime's class.

`fallback.py` decides whether a call goes to onnxkiln or to ONNX Runtime itself.
"""

import functools
import os
import sys
import weakref
from abc import ABCMeta
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import filterfalse
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

from onnxkiln.base.errors import InputError
from onnxkiln.base.formats import Precision
from onnxkiln.base.ort import CPU, runtime, session_class
from onnxkiln.base.report import Check, Report
from onnxkiln.base.signature import SizesDisagree
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.base.system import after_fork
from onnxkiln.compat import feeds, io_binding
from onnxkiln.compat.arguments import Arguments
from onnxkiln.compat.errors import (
    OnlyOnnxRuntimeCan,
)
from onnxkiln.compat.fallback import Engines
from onnxkiln.compat.import_hook import when_imported
from onnxkiln.compat.node_args import NodeArg, axis_names, described
from onnxkiln.compat.session_options import (
    HonouredOptions,
    Providers,
    has_adapters,
)
from onnxkiln.runtime.session import Session, executor_of

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")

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

    _engines: Engines
    _patch_options: Mapping[str, Any] | None = None  # Set in a session that `patch` made.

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
        self._sess_options_initial = sess_options
        self._enable_fallback = bool(int(options.get("enable_fallback", 1)))
        model = path_or_bytes if path is None else _absolute(path)
        settings = HonouredOptions.of(sess_options)
        self._open(
            Arguments(model, settings, providers, provider_options, options, self._patch_options)
        )

    @property
    def _session(self) -> Session | None:
        return self._engines.ours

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
        return Report("ort", Precision.F32, check, fallback=self._engines.reason)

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
            return list(self._engines.original().get_inputs())
        return self._described(self._session, filterfalse(_has_default, self._session.inputs))

    def get_outputs(self) -> list[NodeArg]:
        if self._session is None:
            return list(self._engines.original().get_outputs())
        return self._described(self._session, self._session.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        if self._session is None:
            return list(self._engines.original().get_overridable_initializers())
        return self._described(self._session, filter(_has_default, self._session.inputs))

    def get_modelmeta(self) -> Any:
        if self._session is None:
            return self._engines.original().get_modelmeta()
        about = executor_of(self._session).interface.about
        return SimpleNamespace(**about, custom_metadata_map=self._session.metadata)

    def get_providers(self) -> list[str]:
        """The providers in use. The native engine counts as the CPU provider."""
        if self._session is None:
            return list(self._engines.original().get_providers())
        return list(executor_of(self._session).manifest.details.get("providers", [CPU]))

    def get_provider_options(self) -> dict[str, dict[str, Any]]:
        if self._session is None:
            return dict(self._engines.original().get_provider_options())
        given = dict(self._arguments.paired_providers)
        return {name: dict(given.get(name, {})) for name in self.get_providers()}

    def set_providers(
        self,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
    ) -> None:
        """Load the model again for other providers."""
        arguments = self._arguments._replace(providers=providers, provider_options=provider_options)
        self._open(arguments, must_start=True)
        if self._enable_fallback:
            self.enable_fallback()

    def get_session_options(self) -> Any:
        if self._session is None:  # The model may have added to them.
            return self._engines.original().get_session_options()
        return self._sess_options_initial or self._arguments.settings.rebuilt()

    def disable_fallback(self) -> None:
        """Keep ONNX Runtime from retrying a failed run on the CPU. onnxkiln never does that."""
        self._enable_fallback = False
        if self._session is None:
            self._engines.original().disable_fallback()

    def enable_fallback(self) -> None:
        self._enable_fallback = True
        if self._session is None:
            self._engines.original().enable_fallback()

    def end_profiling(self) -> str:
        """The name of the profile's file, which is empty without `enable_profiling`."""
        return str(self._engines.original().end_profiling()) if self._session is None else ""

    def __getattr__(self, name: str) -> Any:
        if name in _PRIVATE_GETTERS:
            return getattr(self, _PRIVATE_GETTERS[name])()
        if name in _PRIVATE_OF_ORIGINAL or (name[0] != "_" and hasattr(session_class(), name)):
            return getattr(self._engines.original(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        if self._session is None and not self._arguments.settings.is_complete:
            raise TypeError("cannot pickle this session: its SessionOptions cannot be copied")
        return vars(self) | dict.fromkeys(("_engines", "_close_engines", "_sess_options_initial"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(self._arguments)

    def _open(self, arguments: Arguments, must_start: bool = False) -> None:
        """Load the model. If that fails, the session stays as it was."""
        engines = Engines(
            arguments,
            self._sess_options_initial,
            must_start=must_start,
            require_device=not self._enable_fallback,
        )
        close_previous = vars(self).get("_close_engines")
        self._arguments, self._engines, self._sizes = arguments, engines, arguments.settings.sizes
        self._axis_names = axis_names(arguments.model) if engines.ours else {}
        self._close_engines = weakref.finalize(self, engines.close)
        if close_previous:
            close_previous()

    def _attempt(self, ours: Callable[[], T], theirs: Callable[[Any], T]) -> T:
        return self._engines.attempt(ours, theirs)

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
            answer = self._engines.with_unnamed_axes().run(inputs, wanted, out=out, cancel=cancel)
        except InputError as error:
            raise feeds.more_exactly(error, session, inputs, wanted) from None
        return [answer[name] for name in wanted or (spec.name for spec in session.outputs)]

    def _described(self, session: Session, specs: Iterable[TensorSpec]) -> list[NodeArg]:
        types = executor_of(session).manifest.details.get("types", {})
        return [described(spec, types, self._axis_names, self._sizes) for spec in specs]


def _native_stand_in(session: object) -> InferenceSession | None:
    """Our session behind an object of either class, unless ONNX Runtime runs its model."""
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


def _has_default(spec: TensorSpec) -> bool:
    return spec.optional and not (spec.dtype.hasobject and spec.shape is None)
