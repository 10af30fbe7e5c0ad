"""Opens a model on onnxkiln or on one of its peers, each as its own users would.

Run as a child process, this module times one start. Importing a runtime is part of its start, so
none is imported at the top.
"""

import os
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Tensors = Mapping[str, np.ndarray[Any, Any]]
Run = Callable[[Tensors], Tensors]


def _open_onnxkiln(model: str, **options: Any) -> Run:
    import onnxkiln

    return onnxkiln.load(model, **options).run


def open_onnxruntime(model: str, *, threads: int) -> Run:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession  # Never ours.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    session = InferenceSession(model, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def open_openvino(model: str, *, threads: int, precision: str = "f32", cache: str = "") -> Run:
    # OpenVINO reports its use through this package if it can import it.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Left to itself, it computes in bf16 where the CPU can.
        "INFERENCE_PRECISION_HINT": precision,
        "CACHE_DIR": cache,
    }
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    request = compiled.create_infer_request()
    places = {name: at for at, output in enumerate(compiled.outputs) for name in output.get_names()}

    def run(inputs: Tensors) -> Tensors:
        results = request.infer(inputs, share_inputs=True).to_tuple()
        return {name: results[at] for name, at in places.items()}

    return run


_OPENERS: dict[str, Callable[..., Run]] = {
    "onnxkiln": _open_onnxkiln,
    "onnxruntime": open_onnxruntime,
    "openvino": open_openvino,
}


_opened: list[Run] = []  # The model stays open, so that the parent can measure our memory.


def _time_start(runtime: str, model: str, options: Mapping[str, Any], inputs: Tensors) -> float:
    """The seconds from importing the runtime to its first answer."""
    inputs = {name: array.copy() for name, array in inputs.items()}  # They arrive read-only.
    # Starting this process imported a little of onnxkiln. Its start must pay for that too.
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxkiln"]:
        del sys.modules[name]
    start = time.perf_counter()
    _opened.append(_OPENERS[runtime](model, **options))
    _opened[-1](inputs)
    return time.perf_counter() - start


if __name__ == "__main__":
    from onnxkiln.base.child.protocol import serve

    serve(_time_start)
