"""`patch`: makes every later `onnxruntime.InferenceSession` one of ours.

The class is changed in place and not replaced, so names that were imported earlier, subclasses
and `isinstance` all keep working. A session that we take over holds a stand-in, and its methods
pass their calls on. For any other session they do what they always did.
"""

import dataclasses
import functools
import multiprocessing
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from onnxkiln.base.errors import Cancelled, InputError, KilnError
from onnxkiln.base.options import Options, checked_count, checked_options
from onnxkiln.base.ort import runtime
from onnxkiln.base.report import Report
from onnxkiln.base.signature import listed
from onnxkiln.compat.errors import OnlyOnnxRuntimeCan
from onnxkiln.compat.inference_session import LOAD_OPTIONS, STAND_IN, InferenceSession
from onnxkiln.compat.node_args import without_axis_names
from onnxkiln.compat.original import Original
from onnxkiln.compat.session_options import Providers, paired
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.targets.ort.providers import accelerators

_active: list["Patch"] = []  # The last one's options apply.


class Outcome(NamedTuple):
    """What is left of a session once the program has dropped it."""

    model: str
    target: str
    report: Report
    runs_handed_over: int


class Patch:
    """What `patch` returns. Leaving a `with` block calls `undo`."""

    def __init__(
        self, options: Mapping[str, Any], on_session: Callable[[Outcome], None] | None = None
    ) -> None:
        self._options, self._on_session = {"wait": False, **options}, on_session
        self._made: list[tuple[weakref.ref[Any], PatchedSession] | Outcome] = []
        self._outcomes: list[Outcome] = []  # Distinct ones, so that dropped sessions can share.
        _take_over_class()
        _active.append(self)

    @property
    def sessions(self) -> list[Any]:
        """The sessions made under this patch, in order.

        They are not kept alive. One that has been freed leaves a record of `target` and `report`.
        """
        return [
            made if isinstance(made, Outcome) else made[0]() or made[1]._outcome()
            for made in self._made
        ]

    def undo(self) -> None:
        """Leave later sessions to ONNX Runtime again. Those that exist go on as they are."""
        if self in _active:
            _active.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def _add(self, session: Any, stand_in: "PatchedSession") -> None:
        made = weakref.ref(session), stand_in
        self._made.append(made)
        weakref.finalize(session, self._keep_outcome, made).atexit = False
        if self._on_session:
            self._on_session(stand_in._outcome())

    def _outcomes_now(self) -> list[Outcome]:
        return [made if isinstance(made, Outcome) else made[1]._outcome() for made in self._made]

    def _keep_outcome(self, made: tuple[weakref.ref[Any], "PatchedSession"]) -> None:
        outcome = made[1]._outcome()
        if outcome not in self._outcomes:
            self._outcomes.append(outcome)
        index = next(n for n in reversed(range(len(self._made))) if self._made[n] is made)
        self._made[index] = self._outcomes[self._outcomes.index(outcome)]


def patch(**options: Any) -> Patch:
    """Run every later `onnxruntime.InferenceSession` on onnxkiln, here and in worker processes.

    The options are those of `load`, but `wait` is False unless it is given. Whatever onnxkiln
    cannot do goes to ONNX Runtime itself.
    """
    if unknown := options.keys() - LOAD_OPTIONS:
        raise InputError(f"patch takes the options of load, and not {listed(sorted(unknown))}")
    names = {field.name for field in dataclasses.fields(Options)} & options.keys()
    checked = checked_options(**{name: options[name] for name in names})
    if options.get("threads") is not None:
        checked_count("threads", options["threads"])
    # A new process gets a copy of this dict before its target and arguments are unpickled.
    multiprocessing.current_process()._config["onnxkiln"] = _Inherited()  # type: ignore[attr-defined]
    return Patch(options | {name: getattr(checked, name) for name in names})


class PatchedSession(InferenceSession):
    """The stand-in of a program that does not know of us, so no failure of ours may reach it."""

    def __init__(self, options: Mapping[str, Any], /, *arguments: Any, **keywords: Any) -> None:
        self._options = options
        super().__init__(*arguments, **keywords)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_options": _portable(self._options)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _take_over_class()  # The session that holds this one needs its methods, patch or no patch.
        super().__setstate__(state)

    def _load(
        self,
        providers: Providers | None,
        provider_options: Sequence[Mapping[str, Any]] | None,
        original: Original,
    ) -> Session | str:
        try:
            if obstacle := self._obstacle(providers, provider_options):
                return obstacle
            return self._load_for(original, self._load_options(), pin=True)
        except Cancelled:
            raise
        except Exception as error:
            return str(error) or type(error).__name__

    def _obstacle(
        self, providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None
    ) -> str | None:
        """What in the arguments needs ONNX Runtime itself, if anything does."""
        ort = runtime()
        if not isinstance(self._model, str | bytes):
            return "the model is neither a path nor bytes"
        unhonoured = self._settings.unhonoured(self._keywords)
        if names := [each.name for each in unhonoured if not each.is_tuning]:
            return f"only ONNX Runtime can honour {', '.join(dict.fromkeys(names))}"
        available = ort.get_available_providers()
        for name, _ in accelerators(paired(providers, provider_options)):
            if name in available or name not in ort.get_all_providers():
                return f"the program asks for {name}"
        # This raises and warns as the program is used to.
        check = ort.capi.onnxruntime_inference_collection.check_and_normalize_provider_args
        check(providers, provider_options, available)
        return None

    def _failure_to_retry(self, error: Exception) -> KilnError | None:
        if isinstance(error, Cancelled):
            return super()._failure_to_retry(error)
        return error if isinstance(error, KilnError) else None

    def _load_unnamed(self, session: Session) -> Session:
        if self._options["wait"]:
            return super()._load_unnamed(session)
        # This way does not stall the program, but a copy in memory cannot reach external data.
        if self._runs_handed_over:  # It may have failed before, and the copy is costly.
            raise OnlyOnnxRuntimeCan
        return load(without_axis_names(self._original.readable_model()), **self._load_options())

    def _load_options(self) -> dict[str, Any]:
        return {"threads": self._settings.threads, **self._options}

    def _outcome(self) -> Outcome:
        model = self._model_path or f"a model of {len(self._model):,} bytes"
        # Asking a session may make it switch engines, which is no job for the garbage collector.
        report = (
            self.report if self._session is None else executor_of(self._session).manifest.report
        )
        return Outcome(model, report.target, report, self._runs_handed_over)


class _Inherited:
    """Unpickling it in a spawned worker repeats the patch that was active in the parent."""

    def __reduce__(self) -> tuple[Any, ...]:
        return (_inherit, (_portable(_active[-1]._options),)) if _active else (_Inherited, ())


def _inherit(options: dict[str, Any]) -> _Inherited:
    Patch(options)
    return _Inherited()


def _portable(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in ("cancel", "progress")}


@functools.cache
def _take_over_class() -> None:
    kind = runtime().capi.onnxruntime_inference_collection.InferenceSession
    for name in dir(kind):
        if not name.startswith("_") and callable(getattr(kind, name)):
            setattr(kind, name, _passing_on(name, getattr(kind, name)))
    kind.__init__ = _taking_over(kind.__init__)
    kind.__getattr__ = _attribute_of_stand_in


def _taking_over(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def take_over(session: Any, *arguments: Any, **keywords: Any) -> None:
        vars(session).pop(STAND_IN, None)
        patches = _active[:]
        if not patches or _is_exempt(type(session)):
            initialize(session, *arguments, **keywords)
            return
        stand_in = PatchedSession(patches[-1]._options, *arguments, **keywords)
        vars(session)[STAND_IN] = stand_in
        for each in patches:
            each._add(session, stand_in)

    return take_over


def _is_exempt(kind: Any) -> bool:
    """Our own sessions are, and so are those of a subclass that opens models in its own way."""
    opener = kind._create_inference_session
    return hasattr(kind, "is_exempt_from_patch") or not opener.__module__.startswith("onnxruntime")


def _passing_on(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def pass_on(session: Any, *arguments: Any, **keywords: Any) -> Any:
        stand_in = vars(session).get(STAND_IN)
        if stand_in is None:
            return method(session, *arguments, **keywords)
        return getattr(stand_in, name)(*arguments, **keywords)

    return pass_on


def _attribute_of_stand_in(session: Any, name: str) -> Any:
    if STAND_IN in vars(session) and not name.startswith("__"):
        return getattr(vars(session)[STAND_IN], name)
    raise AttributeError(f"{type(session).__name__!r} object has no attribute {name!r}")
