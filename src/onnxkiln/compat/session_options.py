"""Turns the arguments of `onnxruntime.InferenceSession` into options of `load`.

What cannot be honoured is reported. ONNX Runtime itself is not imported here.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxkiln.base.errors import InputError
from onnxkiln.base.notices import inform, warn
from onnxkiln.targets.ort.providers import accelerators

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

# Keywords that only ONNX Runtime has.
_KEYWORDS = ("disabled_optimizers", "read_config_from_model")

# These only tune ONNX Runtime's memory, and libraries turn them off as a habit.
_HINTS = ("enable_cpu_mem_arena", "enable_mem_pattern", "enable_mem_reuse")

# SessionOptions cannot list its entries, so these, the ones in common use, are asked for by name.
_CONFIG_ENTRIES = (
    "ep.context_enable",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "optimization.disable_specified_optimizers",
    "optimization.enable_gelu_approximation",
    "session.disable_cpu_ep_fallback",
    "session.disable_prepacking",
    "session.disable_quant_qdq",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op.allow_spinning",
    "session.intra_op.allow_spinning",
    "session.intra_op_thread_affinities",
    "session.load_model_format",
    "session.set_denormal_as_zero",
    "session.use_env_allocators",
    "session.x64quantprecision",
)


def load_options(
    sess_options: Any,
    providers: Providers | None,
    provider_options: Sequence[Mapping[str, Any]] | None,
    keywords: Mapping[str, Any],
) -> dict[str, Any]:
    options = dict(keywords)
    options["providers"] = accelerators(_paired(providers, provider_options)) or None
    if not int(options.pop("enable_fallback", 1)):
        options.setdefault("require_device", True)
    ignored = [name for name in _KEYWORDS if options.pop(name, None)]
    if sess_options is not None:
        if not hasattr(sess_options, "intra_op_num_threads"):
            raise InputError(f"sess_options must be SessionOptions, not {sess_options!r:.60}")
        options.setdefault("threads", max(sess_options.intra_op_num_threads, 0) or None)
        ignored += _not_honoured(sess_options)
        hints = [name for name in _HINTS if not getattr(sess_options, name, True)]
        if hints:
            inform(f"onnxkiln plans memory itself, and ignores {', '.join(hints)}")
    if ignored:
        warn(f"onnxkiln cannot honour these options, and ignores them: {', '.join(ignored)}")
    return options


def _paired(
    providers: Providers | None, options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(providers, str):
        providers = [providers]
    pairs = [(each, {}) if isinstance(each, str) else each for each in providers or ()]
    if not options:
        return pairs
    if len(options) != len(pairs):
        raise InputError("provider_options must have one entry for each of the providers")
    return [(name, {**own, **more}) for (name, own), more in zip(pairs, options, strict=True)]


def _not_honoured(options: Any) -> Iterator[str]:
    for name in ("enable_profiling", "optimized_model_filepath", "use_deterministic_compute"):
        if getattr(options, name, None):
            yield name
    for name, honoured in (
        (
            "graph_optimization_level",
            ("ORT_ENABLE_ALL", "ORT_ENABLE_LAYOUT", "ORT_ENABLE_EXTENDED"),
        ),
        ("execution_mode", ("ORT_SEQUENTIAL",)),
        ("execution_order", ("DEFAULT",)),
    ):
        if (chosen := getattr(options, name).name) not in honoured:
            yield f"{name}={chosen}"
    if options.has_providers():
        yield "providers added to SessionOptions (pass them as `providers`)"
    for key in _CONFIG_ENTRIES:
        try:
            yield f"{key}={options.get_session_config_entry(key)}"
        except RuntimeError:
            continue
