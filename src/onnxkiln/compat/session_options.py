"""Reads the arguments of `onnxruntime.InferenceSession`, and says which we cannot honour.

SessionOptions does not reveal what its methods were given. Once `record_calls` has run, those
calls are recorded for every new object. Only that function and `rebuilt` import ONNX Runtime.
"""

import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from onnxkiln.base.errors import InputError
from onnxkiln.base.ort import runtime
from onnxkiln.compat.errors import joined

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]
Call = tuple[str, tuple[Any, ...], dict[str, Any]]  # A method's name and its arguments.

_ADD_ENTRY = "add_session_config_entry"
_OVERRIDE_SIZE = "add_free_dimension_override_by_name"

# These only tune ONNX Runtime's memory, and libraries turn them off as a habit.
_MEMORY_HINTS = ("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse")

_USUAL_CHOICES = {
    "graph_optimization_level": ("ORT_ENABLE_ALL", "ORT_ENABLE_LAYOUT", "ORT_ENABLE_EXTENDED"),
    "execution_mode": ("ORT_SEQUENTIAL",),
    "execution_order": ("DEFAULT",),
}

# These change only how fast ONNX Runtime is.
_TUNING_ENTRIES = (
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "optimization.enable_gelu_approximation",
    "session.disable_prepacking",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.set_denormal_as_zero",
    "session.use_env_allocators",
    "session.x64quantprecision",
)

# Where calls were not recorded, the config entries in common use are asked for by name.
_COMMON_ENTRIES = (
    *_TUNING_ENTRIES,
    "ep.context_enable",
    "optimization.disable_specified_optimizers",
    "session.disable_cpu_ep_fallback",
    "session.disable_quant_qdq",
    "session.intra_op_thread_affinities",
    "session.load_model_format",
)

_calls: weakref.WeakKeyDictionary[Any, list[Call]] = weakref.WeakKeyDictionary()


class Unhonoured(NamedTuple):
    """An option that only ONNX Runtime can act on."""

    name: str
    is_tuning: bool = False  # It changes nothing but speed.
    is_needed: bool = False  # Without it, an answer would be wrong or a file would be missing.


class HonouredOptions(NamedTuple):
    """A copy of SessionOptions as they were when a session was made."""

    attributes: dict[str, Any]
    calls: list[Call]
    is_complete: bool  # Every call was recorded.

    @classmethod
    def of(cls, options: Any) -> Self:
        if not options:
            return cls({}, [], is_complete=True)
        if not hasattr(options, "intra_op_num_threads"):
            problem = f"sess_options must be SessionOptions, not {options!r:.60}"
            raise joined(InputError(problem), TypeError(problem))
        # A subclass may add properties of its own.
        kind = next(
            (each for each in type(options).__mro__ if each.__module__.startswith("onnxruntime.")),
            type(options),
        )
        names = [name for name in dir(kind) if getattr(getattr(kind, name), "fset", None)]
        attributes = {name: getattr(options, name) for name in names}
        if options in _calls:
            return cls(attributes, list(_calls[options]), is_complete=True)
        return cls(attributes, list(_revealed_calls(options)), is_complete=False)

    def rebuilt(self) -> Any:
        options = runtime().SessionOptions()
        for name, value in self.attributes.items():
            setattr(options, name, value)
        for method, arguments, keywords in self.calls:
            getattr(options, method)(*arguments, **keywords)
        return options

    @property
    def threads(self) -> int | None:
        return max(self.attributes.get("intra_op_num_threads", 0), 0) or None

    @property
    def sizes(self) -> dict[str, int]:
        """The free dimensions that were overridden by name."""
        return {given[0]: given[1] for method, given, _ in self.calls if method == _OVERRIDE_SIZE}

    @property
    def memory_hints(self) -> list[str]:
        return [name for name in _MEMORY_HINTS if not self.attributes.get(name, True)]

    def unhonoured(self, keywords: Mapping[str, Any]) -> Iterator[Unhonoured]:
        if keywords.get("disabled_optimizers"):
            yield Unhonoured("disabled_optimizers")
        if "read_config_from_model" in keywords:
            if int(keywords["read_config_from_model"]):
                yield Unhonoured("read_config_from_model", is_needed=True)
        elif os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1":
            yield Unhonoured("ORT_LOAD_CONFIG_FROM_MODEL", is_needed=True)
        for name in ("enable_profiling", "optimized_model_filepath"):
            if self.attributes.get(name):
                yield Unhonoured(name, is_needed=True)
        if self.attributes.get("use_deterministic_compute"):
            yield Unhonoured("use_deterministic_compute")
        for name, usual in _USUAL_CHOICES.items():
            if name in self.attributes and (chosen := self.attributes[name].name) not in usual:
                yield Unhonoured(f"{name}={chosen}", is_tuning=name.startswith("execution_"))
        for method, given, _ in self.calls:
            if method == _ADD_ENTRY:
                yield Unhonoured("=".join(given), is_tuning=given[0] in _TUNING_ENTRIES)
            elif method != _OVERRIDE_SIZE:
                yield Unhonoured(method, is_needed=True)


def paired(
    providers: Providers | None, options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    """Each provider with its options, which may come beside its name or in a second list."""
    if isinstance(providers, str):
        providers = [providers]
    pairs = [(each, {}) if isinstance(each, str) else each for each in providers or ()]
    if not options:
        return pairs
    if len(options) != len(pairs):
        raise InputError("provider_options must have one entry for each of the providers")
    return [(name, {**own, **more}) for (name, own), more in zip(pairs, options, strict=True)]


def has_adapters(run_options: Any) -> bool:
    """Whether RunOptions were seen to get LoRA adapters, which replace weights."""
    return run_options is not None and run_options in _calls


@functools.cache
def record_calls() -> None:
    """From now on, note what is added to SessionOptions and RunOptions."""
    ort = runtime()
    kind, initialize = ort.SessionOptions, ort.SessionOptions.__init__

    @functools.wraps(initialize)
    def start_recording(options: Any) -> None:
        initialize(options)
        _calls[options] = []

    kind.__init__ = start_recording
    for name in dir(kind):
        if name.startswith(("add_", "register_", "set_")):
            setattr(kind, name, _recorded(name, getattr(kind, name), from_start=True))
    add_adapter = ort.RunOptions.add_active_adapter
    ort.RunOptions.add_active_adapter = _recorded("add_active_adapter", add_adapter, False)


def _recorded(name: str, method: Callable[..., Any], from_start: bool) -> Callable[..., Any]:
    """With `from_start`, an object that was made before recording began gets no record."""

    @functools.wraps(method)
    def record(options: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(options, *arguments, **keywords)
        if options in _calls or not from_start:
            _calls.setdefault(options, []).append((name, arguments, keywords))
        return result

    return record


def _revealed_calls(options: Any) -> Iterator[Call]:
    if hasattr(options, "has_providers") and options.has_providers():  # Not in release 1.21.
        yield "add_provider", (), {}
    for key in _COMMON_ENTRIES:
        with suppress(RuntimeError):
            yield _ADD_ENTRY, (key, options.get_session_config_entry(key)), {}
