"""Opens a model on onnxkiln or on one of its peers, each as its own users would.

Run as a script, this times one start in a fresh process. That is why it imports nothing of
onnxkiln at the top: importing a runtime is part of its start.
"""

import os
import pickle
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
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


def _time_start(job: Path) -> None:
    """Print the seconds from import to first answer, and live on until standard input ends."""
    runtime, model, options, inputs = pickle.loads(job.read_bytes())
    start = time.perf_counter()
    run = _OPENERS[runtime](model, **options)
    run(inputs)
    print(time.perf_counter() - start, flush=True)
    sys.stdin.read()
    os._exit(0)  # Nothing needs closing, and the peers are slow at it.


if __name__ == "__main__":
    _time_start(Path(sys.argv[1]))
