"""Opens a model on ONNX Runtime, and raises where that would silently fall back to the CPU."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxkiln.base.errors import DeviceError, KilnError, ModelError, UnsupportedError
from onnxkiln.base.ort import (
    Provider,
    is_error,
    new_session,
    plain_message,
    runtime,
    session_options,
)
from onnxkiln.base.system import utf8_path
from onnxkiln.engine.ort import OrtRunner
from onnxkiln.store.files import Files, Scratch, pin, write_files
from onnxkiln.targets.ort.providers import OPENVINO, preload_libraries, traits, with_cache

if TYPE_CHECKING:
    from onnxkiln.targets.ort.graph_info import GraphInfo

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


def runner_for(
    open_model: Callable[[Any], Any],
    read_graph: Callable[[], "GraphInfo"],
    *,
    optimize: bool = True,
    exact_int8: bool = False,
    has_loop: bool = False,
) -> OrtRunner:
    """`open_model` takes SessionOptions and returns a session."""

    def opener(threads: int, profile: Path | None) -> Any:
        options = session_options(threads, optimize=optimize, exact_int8=exact_int8)
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, utf8_path(profile)
        return open_model(options)

    return OrtRunner(opener, read_graph, has_loop=has_loop)


class PreparedFiles:
    """What `build` wrote. ONNX Runtime maps the weights from their folder."""

    def __init__(self, files: Files, providers: Sequence[Provider]) -> None:
        compiled = [name for name in files.names if name.startswith(f"{COMPILED}/")]
        # A fork or another number of threads opens the model again, perhaps with the cache gone.
        self._files = pin(files, [name for name in files.names if name not in compiled])
        self._providers = providers
        if providers:  # They add to their caches as shapes change, so they get a copy.
            self._scratch = Scratch()
            write_files(files, self._scratch.path, compiled)
            folder = self._scratch.path / COMPILED
            self._providers = [with_cache(provider, folder) for provider in providers]

    def open(self, options: Any) -> Any:
        files = self._files
        try:
            model: Path | bytes = files.folder() / MODEL
        except OSError:  # The files are in memory, and no folder can be written.
            model, names = bytes(files.view(MODEL)), [name for name in files.names if name != MODEL]
            views = [files.view(name) for name in names]
            options.add_external_initializers_from_files_in_memory(names, views, [*map(len, views)])
        return open_session(model, options, self._providers)

    def read_graph(self) -> "GraphInfo":
        from onnxkiln.targets.ort.graph_info import GRAPH_INFO, GraphInfo

        return GraphInfo(json.loads(bytes(self._files.view(GRAPH_INFO))))


def describe_session(session: Any) -> dict[str, Any]:
    """The providers in use, and the types of the inputs and outputs that are not tensors."""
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
    """If the CPU refuses the model too, the fault is in the model and not in the device."""
    options.graph_optimization_level = runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    open_session(model, options)


def _refusal(error: Exception) -> KilnError:
    if is_error(error, "NotImplemented"):
        return UnsupportedError(f"ONNX Runtime cannot run this model: {plain_message(error)}")
    return ModelError(f"ONNX Runtime refuses this model: {plain_message(error)}")
