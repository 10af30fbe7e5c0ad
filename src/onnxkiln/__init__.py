"""Prepare an ONNX model once for the place where it will run."""

import importlib
import os

# ONNX Runtime reads this when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from onnxkiln.base.errors import (
    Cancelled,
    CheckError,
    DeviceError,
    InputError,
    KilnError,
    ModelError,
    UnsupportedError,
)
from onnxkiln.compat.import_hook import when_imported
from onnxkiln.compat.recording import record_calls

TYPE_CHECKING = False  # Importing typing would slow the start of `exec`.
if TYPE_CHECKING:
    from onnxkiln import backend
    from onnxkiln.compat.inference_session import InferenceSession
    from onnxkiln.compat.patching import patch
    from onnxkiln.exporting.export import export
    from onnxkiln.runtime.batching.batcher import Batcher
    from onnxkiln.runtime.loading import load, prepare
    from onnxkiln.runtime.session import Session
    from onnxkiln.scheduling.scheduler import QueueFull
    from onnxkiln.tasks.embedding.embedder import Embedder
    from onnxkiln.tasks.embedding.reranker import Reranker
    from onnxkiln.tasks.generation.generator import Generator
    from onnxkiln.tasks.speech.transcriber import Transcriber
    from onnxkiln.tools.audit import audit
    from onnxkiln.tools.doctor import doctor
    from onnxkiln.tools.inspect import inspect
    from onnxkiln.tools.optimize import optimize
    from onnxkiln.tools.verify import verify

__version__ = "0.1.0"

when_imported("onnxruntime", record_calls)  # Before the program makes its SessionOptions.

__all__ = [
    "Batcher",
    "Cancelled",
    "CheckError",
    "DeviceError",
    "Embedder",
    "Generator",
    "InferenceSession",
    "InputError",
    "KilnError",
    "ModelError",
    "QueueFull",
    "Reranker",
    "Session",
    "Transcriber",
    "UnsupportedError",
    "audit",
    "backend",
    "doctor",
    "export",
    "inspect",
    "load",
    "optimize",
    "patch",
    "prepare",
    "verify",
]

# Names are imported at first use, so that a warm start pays only for what it runs.
_HOMES = {
    "Batcher": "runtime.batching.batcher",
    "Embedder": "tasks.embedding.embedder",
    "Generator": "tasks.generation.generator",
    "InferenceSession": "compat.inference_session",
    "QueueFull": "scheduling.scheduler",
    "Reranker": "tasks.embedding.reranker",
    "Session": "runtime.session",
    "Transcriber": "tasks.speech.transcriber",
    "audit": "tools.audit",
    "doctor": "tools.doctor",
    "export": "exporting.export",
    "inspect": "tools.inspect",
    "load": "runtime.loading",
    "optimize": "tools.optimize",
    "patch": "compat.patching",
    "prepare": "runtime.loading",
    "verify": "tools.verify",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "backend":
            return importlib.import_module("onnxkiln.backend")
        if name not in _HOMES:
            raise AttributeError(f"module 'onnxkiln' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"onnxkiln.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
