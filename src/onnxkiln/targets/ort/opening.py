"""Opens a model on ONNX Runtime, and never lets it fall back to the CPU in silence."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onnxkiln.base.errors import DeviceError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.ort import Provider, is_error, new_session, plain_message, runtime
from onnxkiln.store.files import Files
from onnxkiln.targets.ort.providers import OPENVINO, preload_libraries, traits

MODEL = "model.onnx"
COMPILED = "compiled"  # The folder of the providers' own caches.


def open_session(model: Path | bytes, options: Any, providers: Sequence[Provider] = ()) -> Any:
    """A session on which the first provider, at least, is active."""
    ort = runtime()
    preload_libraries(providers)
    chosen = [_with_threads(provider, options.intra_op_num_threads) for provider in providers]
    if providers and traits(providers[0][0]).compiles:  # It wants to see standard operators.
        options.graph_optimization_level = min(
            options.graph_optimization_level, ort.GraphOptimizationLevel.ORT_ENABLE_BASIC, key=int
        )
    try:
        session = new_session(model, options, chosen)
    except MemoryError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        if not providers:
            raise _refusal(error) from error
        _require_loads_on_cpu(model, options)
        raise DeviceError(f"{providers[0][0]} cannot be used: {plain_message(error)}") from error
    if providers and not {name for name, _ in providers} & set(session.get_providers()):
        raise DeviceError(
            f"{providers[0][0]} did not start. Its driver or libraries may be missing, or one of "
            "its options wrong. ONNX Runtime's log gives the cause."
        )
    return session


def open_in_place(
    files: Files, new_options: Callable[[], Any], providers: Sequence[Provider]
) -> Any:
    """Open a prepared model from its folder, whose weights ONNX Runtime maps."""
    options = new_options()
    try:
        model: Path | bytes = files.folder() / MODEL
    except OSError:  # The files are in memory, and no folder can be written.
        model, names = bytes(files.view(MODEL)), [name for name in files.names if name != MODEL]
        views = [files.view(name) for name in names]
        options.add_external_initializers_from_files_in_memory(names, views, [*map(len, views)])
    return open_session(model, options, providers)


def describe_session(session: Any) -> dict[str, Any]:
    """What `InferenceSession` tells of a model, and a TensorSpec cannot."""
    edges = (*session.get_inputs(), *session.get_outputs())
    return {
        "providers": session.get_providers(),
        "types": {edge.name: edge.type for edge in edges if not edge.type.startswith("tensor")},
    }


def _with_threads(provider: Provider, threads: int) -> tuple[str, dict[str, str]]:
    """OpenVINO has a thread pool of its own, which takes no notice of ONNX Runtime's setting."""
    name, options = provider
    ours = {"num_of_threads": str(threads)} if name == OPENVINO else {}
    return name, ours | dict(options)


def _require_loads_on_cpu(model: Path | bytes, options: Any) -> None:
    """A model that the CPU refuses too is at fault itself, whatever the device did."""
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    open_session(model, options)


def _refusal(error: Exception) -> KilnError:
    if is_error(error, "NotImplemented"):
        return UnsupportedError(f"ONNX Runtime cannot run this model: {plain_message(error)}")
    return ModelError(f"ONNX Runtime refuses this model: {plain_message(error)}")
