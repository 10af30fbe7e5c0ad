"""Opens a model on ONNX Runtime, and never lets it fall back to the CPU in silence."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onnxkiln.base.errors import DeviceError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.ort import Provider, is_error, new_session, plain_message, runtime
from onnxkiln.base.system import utf8_path
from onnxkiln.store.files import Files
from onnxkiln.targets.ort.providers import OPENVINO, preload_libraries, traits

MODEL = "model.onnx"
COMPILED = "compiled"  # The folder of the providers' own caches.

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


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
    """Open a prepared model. Inside a .kiln file its weights are mapped where they lie."""
    # A provider names what it compiled after the model's file, and bytes have no name.
    compiles = any(traits(name).compiles for name, _ in providers)
    container = None if compiles else files.container
    # ONNX Runtime opens the file by its path, which may have been replaced by now.
    if container is not None and container.is_unchanged():
        from onnxkiln.graph.io.locations import relocate

        options = new_options()
        options.add_session_config_entry(_DATA_FOLDER, utf8_path(container.path.parent))
        model = relocate(files.view(MODEL), container.path.name, container.starts)
        session = open_session(model, options, providers)
        if container.is_unchanged():
            return session
    return open_session(files.folder() / MODEL, new_options(), providers)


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
