"""`patch`: makes every later `onnxruntime.InferenceSession` one of ours.

The class is changed in place and not replaced, so names that were imported earlier, subclasses
and `isinstance` all keep working. A session that we take over holds a stand-in, and its methods
pass their calls on. For any other session they do what they always did.
"""

import dataclasses
import functools
import time
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

from onnxkiln.base.errors import InputError
from onnxkiln.base.options import Options, checked_count, checked_options
from onnxkiln.base.ort import runtime
from onnxkiln.base.report import Report
from onnxkiln.base.signature import listed
from onnxkiln.compat.arguments import LOAD_OPTIONS
from onnxkiln.compat.inference_session import STAND_IN, InferenceSession
from onnxkiln.runtime.session import executor_of

T = TypeVar("T")

_active: list["Patch"] = []  # The last one's options apply.


class Outcome(NamedTuple):
    """What is left of a session once the program has dropped it."""

    model: str
    target: str
    report: Report
    runs_handed_over: int


class Observer(Protocol):
    """Is told of every patched session and every run that succeeds."""

    def opened(self, model: str, report: Report) -> None: ...

    def ran(self, model: str, report: Report | None, nanoseconds: int) -> None:
        """There is no report for a run that onnxkiln handed over to ONNX Runtime."""


class Patch:
    """What `patch` returns. Leaving a `with` block calls `undo`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = {"wait": False, **options}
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
    import multiprocessing

    # A new process gets a copy of this dict before its target and arguments are unpickled.
    multiprocessing.current_process()._config["onnxkiln"] = _Inherited()  # type: ignore[attr-defined]
    return Patch(options | {name: getattr(checked, name) for name in names})


class PatchedSession(InferenceSession):
    """The stand-in for a session of a program that does not know about onnxkiln."""

    observer: ClassVar[Observer | None] = None

    def __init__(self, options: Mapping[str, Any], /, *arguments: Any, **keywords: Any) -> None:
        self._patch_options = options
        super().__init__(*arguments, **keywords)
        if self.observer:
            outcome = self._outcome()
            self.observer.opened(outcome.model, outcome.report)

    def __getstate__(self) -> dict[str, Any]:
        options = _portable(self._patch_options or {})
        arguments = self._arguments._replace(patch_options=options)
        return super().__getstate__() | {"_patch_options": options, "_arguments": arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _take_over_class()  # The session that holds this one needs the patched methods.
        super().__setstate__(state)

    def _attempt(self, ours: Callable[[], T], theirs: Callable[[Any], T]) -> T:
        if self.observer is None:
            return super()._attempt(ours, theirs)
        before, start = self._engines.runs_handed_over, time.perf_counter_ns()
        answer = super()._attempt(ours, theirs)
        elapsed, outcome = time.perf_counter_ns() - start, self._outcome()
        report = outcome.report if outcome.runs_handed_over == before else None
        self.observer.ran(outcome.model, report, elapsed)
        return answer

    def _outcome(self) -> Outcome:
        model = self._model_path or f"a model of {len(self._arguments.model):,} bytes"
        # This runs in the garbage collector too, and `Session.report` could switch engines.
        report = (
            self.report if self._session is None else executor_of(self._session).manifest.report
        )
        return Outcome(model, report.target, report, self._engines.runs_handed_over)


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
    """`patch` leaves alone our own sessions, and a subclass that opens models in its own way."""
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
