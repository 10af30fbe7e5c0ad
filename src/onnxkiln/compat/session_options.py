"""Reads the arguments of `onnxruntime.InferenceSession`, and says which we cannot honour."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from onnxkiln.base.errors import InputError
from onnxkiln.base.ort import runtime
from onnxkiln.compat.errors import joined
from onnxkiln.compat.recording import recorded_calls

if TYPE_CHECKING:
    from onnxkiln.compat.recording import Call

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_ADD_ENTRY = "add_session_config_entry"
_OVERRIDE_SIZE = "add_free_dimension_override_by_name"
_THREADS_VARIABLE = "ORT_INTRA_OP_NUM_THREADS"

# These only tune ONNX Runtime's memory, and many libraries turn them off.
_MEMORY_HINTS = ("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse")

_USUAL_CHOICES = {
    "graph_optimization_level": ("ORT_ENABLE_ALL", "ORT_ENABLE_LAYOUT", "ORT_ENABLE_EXTENDED"),
    "execution_mode": ("ORT_SEQUENTIAL",),
    "execution_order": ("DEFAULT",),
}

# These change only how fast ONNX Runtime is.
TUNING_ENTRIES = (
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

# These choose how ONNX Runtime computes the model. Any other entry may change the model itself,
# such as the one that names the folder of its external weights.
_METHOD_ENTRIES = (
    "optimization.disable_specified_optimizers",
    "session.disable_cpu_ep_fallback",
    "session.disable_quant_qdq",
    "session.intra_op_thread_affinities",
    "session.load_model_format",
)


class Unhonoured(NamedTuple):
    """An option that only ONNX Runtime can act on."""

    name: str
    is_tuning: bool = False  # It changes nothing but speed.
    is_needed: bool = False  # Without it, an answer would be wrong or a file would be missing.


class HonouredOptions(NamedTuple):
    """A copy of SessionOptions as they were when a session was made."""

    attributes: dict[str, Any]
    calls: list["Call"]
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
        calls = recorded_calls(options)
        return cls(attributes, list(calls or ()), is_complete=calls is not None)

    def rebuilt(self) -> Any:
        options = runtime().SessionOptions()
        for name, value in self.attributes.items():
            setattr(options, name, value)
        for method, arguments, keywords in self.calls:
            getattr(options, method)(*arguments, **keywords)
        return options

    @property
    def threads(self) -> int | None:
        """The options' own count, or else that of ONNX Runtime's environment variable."""
        if (count := self.attributes.get("intra_op_num_threads", 0)) > 0:
            return int(count)
        given = os.environ.get(_THREADS_VARIABLE) or "0"
        if not given.isdecimal():
            raise InputError(f"{_THREADS_VARIABLE} must be a whole number, not {given!r}")
        return int(given) or None

    @property
    def sizes(self) -> dict[str, int]:
        """The free dimensions that were overridden by name."""
        return {given[0]: given[1] for method, given, _ in self.calls if method == _OVERRIDE_SIZE}

    @property
    def memory_hints(self) -> list[str]:
        return [name for name in _MEMORY_HINTS if not self.attributes.get(name, True)]

    def unhonoured(self, keywords: Mapping[str, Any]) -> Iterator[Unhonoured]:
        if not self.is_complete:
            yield Unhonoured("SessionOptions made before `import onnxkiln`", is_needed=True)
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
                is_tuning = given[0] in TUNING_ENTRIES
                is_needed = not is_tuning and given[0] not in _METHOD_ENTRIES
                yield Unhonoured("=".join(given), is_tuning, is_needed)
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


def has_adapters(run_options: Any, takes_adapters: bool) -> bool:
    """Whether RunOptions may hold LoRA adapters, which replace the defaults of a model's inputs."""
    calls = recorded_calls(run_options)
    if calls is None:
        return takes_adapters
    return any(method == "add_active_adapter" for method, _, _ in calls)
