"""Imports ONNX Runtime, opens its sessions, and reads its errors.

A program may replace `onnxruntime.InferenceSession` with our own class, so no other module uses
that name.
"""

import functools
import importlib
import re
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxkiln.base.errors import DeviceError
from onnxkiln.base.specs import Array
from onnxkiln.base.system import after_fork, keep_for_ever, utf8_path

CPU = "CPUExecutionProvider"
SILENT = 4  # A log level. Whatever goes wrong is raised, and need not be printed too.
# From version 4 a weight need not be an input. Later ones add only types and annotations, and
# ONNX Runtime refuses a version that it does not know.
IR_VERSION = 10

Provider = tuple[str, Mapping[str, str]]

_sessions: weakref.WeakSet[Any] = weakref.WeakSet()


def _never_free_sessions() -> None:
    """After a fork a session has lost its threads, and freeing it would wait for them for ever."""
    for session in _sessions:
        keep_for_ever(session)


after_fork(_never_free_sessions)  # Registered first, so it runs before a runner drops a session.


def runtime() -> ModuleType:
    """Import onnxruntime, or raise DeviceError and say how to get it."""
    try:
        module = importlib.import_module("onnxruntime")
        module.get_available_providers()
    except (ImportError, AttributeError, OSError) as error:
        # Removing one of two builds that share the import name leaves a package with nothing in it.
        raise DeviceError(
            f"ONNX Runtime cannot be imported ({error}). "
            "Run `pip install --force-reinstall onnxruntime`, or install another build of it."
        ) from error
    return module


@functools.cache
def session_class() -> Any:
    """ONNX Runtime's own InferenceSession, as a subclass that `patch` leaves alone."""
    defined = runtime().capi.onnxruntime_inference_collection.InferenceSession

    class InferenceSession(defined):  # type: ignore[misc, valid-type]
        is_exempt_from_patch = True

        def __init__(self, *arguments: Any, must_start: bool = False, **keywords: Any) -> None:
            """With `must_start`, a provider that fails raises, in every version of ONNX Runtime."""
            self._must_start = must_start
            super().__init__(*arguments, **keywords)
            _sessions.add(self)

        def _create_inference_session(self, *arguments: Any, **keywords: Any) -> None:
            if self._must_start:
                self.disable_fallback()
            super()._create_inference_session(*arguments, **keywords)

    return InferenceSession


def session_options(threads: int, *, optimize: bool, exact_int8: bool = False) -> Any:
    """With `exact_int8`, QDQ nodes are not fused into integer kernels, which may saturate."""
    ort = runtime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = SILENT
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if exact_int8:
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return options


def run_options() -> Any:
    options = runtime().RunOptions()
    options.log_severity_level = SILENT
    return options


def new_session(model: Path | bytes, options: Any, providers: Sequence[Provider] = ()) -> Any:
    """A session that raises when a provider fails, instead of retrying on the CPU."""
    source = model if isinstance(model, bytes) else utf8_path(model)
    return session_class()(source, options, [*providers, CPU], must_start=True)


def unoptimized_session(
    model: Path | bytes, threads: int, to_pack: Mapping[str, Array] | None = None
) -> Any:
    """A session that runs each node as it is written, in as little memory as it can.

    `to_pack` holds the model's external data, by location. Only if there is any does ONNX Runtime
    keep packed copies of weights. The arrays must outlive the session.
    """
    options = session_options(threads, optimize=False)
    options.enable_cpu_mem_arena = False
    options.enable_mem_pattern = False
    options.enable_mem_reuse = False  # A buffer that waits for reuse adds to the peak.
    options.add_session_config_entry("session.disable_prepacking", "0" if to_pack else "1")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if to_pack:
        files = [array.reshape(-1).view("u1") for array in to_pack.values()]
        options.add_external_initializers_from_files_in_memory(
            [*to_pack], files, [*map(len, files)]
        )
        options.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
        options.add_session_config_entry("session.prepack.enable_parallel", "1")
    return new_session(model, options)


def takes_files_in_memory() -> bool:
    """Whether this release lets `unoptimized_session` take `to_pack`."""
    return hasattr(runtime().SessionOptions, "add_external_initializers_from_files_in_memory")


def is_error(error: Exception, *kinds: str) -> bool:
    """Whether an error is of one of ONNX Runtime's classes, such as "EPFail"."""
    classes = runtime().capi.onnxruntime_pybind11_state
    return isinstance(error, tuple(getattr(classes, kind) for kind in kinds))


def plain_message(error: Exception) -> str:
    """ONNX Runtime's message without its status code, paths and C++ signatures."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"Load model from .*? failed: ?", "", text)
    text = re.sub(r"\S+\.(?:cc|cpp|h):\d+ [^()]*\((?:[^()]|\([^()]*\))*\)( const)? ?", "", text)
    text = re.sub(r"\[with .*?\] |\S+\.(?:cc|cpp|h):\d+ \w+ ", "", text)
    return " ".join(text.split())
