"""An exported library, called from a C program, beside the same model in Python."""

import pickle
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import onnxkiln
from benchmarks import contest
from benchmarks.contest import THREADS
from benchmarks.figures import Figure
from benchmarks.suite import FOLDER, ROWS, Inputs, model_path
from onnxkiln.engine.header import ONNX_TYPES
from onnxkiln.exporting.binding import ExportedModel
from onnxkiln.exporting.export import Export
from onnxkiln.exporting.linking import find_zig
from onnxkiln.tools.bench.rounds import PAUSE_SECONDS, TURN_SECONDS, alternate

_ORT_START = """
import pickle, sys, time, numpy, onnxruntime
inputs, options = pickle.load(sys.stdin.buffer), onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
start = time.perf_counter()
onnxruntime.InferenceSession(sys.argv[1], options).run(None, inputs)
print(time.perf_counter() - start)
"""


def measure(key: str, quick: bool) -> list[Figure]:
    row = ROWS[key]
    inputs, folder = row.inputs(), FOLDER / ".exported" / row.model
    cache = contest.options_for(row.model)["cache_dir"]
    made = onnxkiln.export(model_path(row.model), folder, "model", cache_dir=cache)
    command = [_program(made, inputs), made.weights, str(THREADS), str(TURN_SECONDS)]
    ours, python, starts, ort_starts = [], [], [], []
    with (
        contest.load(row.model) as session,
        ExportedModel(made.library, made.weights, THREADS) as exported,
    ):
        expected, answer = session.run(inputs), exported.run(inputs)
        unequal = sum(int(np.sum(answer[name] != expected[name])) for name in expected)
        for _ in range(contest.rounds(quick)):
            ort_starts.append(_ort_start(row.model, inputs))
            start, latency = _time_in_c(command)
            starts.append(start)
            ours.append(latency)
            python += alternate({"": partial(session.run, inputs)}, 1)[""]
    is_minilm = row.model == "minilm"
    return [
        *contest.milliseconds(row.title, {"from C": ours, "from Python": python}),
        contest.ratio(
            row.title, "of Python's", ours, python, "at most 1.03" if is_minilm else "under 1"
        ),
        Figure(row.title, "unequal values", unequal, goal="0"),
        *contest.milliseconds(row.title, {"first answer": starts, "ORT's": ort_starts}),
        contest.ratio(row.title, "sooner", ort_starts, starts, "at least 10" * is_minilm),
        Figure(
            row.title,
            "library",
            made.library.stat().st_size / 1e6,
            "MB",
            goal="under 1" * is_minilm,
        ),
    ]


def _program(made: Export, inputs: Inputs) -> Path:
    tensors = []
    for name, array in inputs.items():
        shape, data = ",".join(map(str, [*array.shape, 0])), ",".join(map(str, array.tobytes()))
        fields = f'"{name}", {ONNX_TYPES[array.dtype.name]}, {array.ndim}'
        tensors.append(f"{{{fields}, (int64_t[]){{{shape}}}, (unsigned char[]){{{data}}}}}")
    folder = made.library.parent
    (folder / "request.h").write_text(f"static kiln_tensor inputs[] = {{{','.join(tensors)}}};\n")
    flags = ["-O2", f"-I{folder}", made.library, f"-Wl,-rpath,{folder}", "-o", folder / "library"]
    subprocess.run([find_zig(), "cc", Path(__file__).with_suffix(".c"), *flags], check=True)
    return folder / "library"


def _time_in_c(command: list[str | Path]) -> tuple[float, float]:
    """The seconds from starting the process to its first answer, and those of a later run."""
    time.sleep(PAUSE_SECONDS)
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        line, first = process.stdout.readline(), time.perf_counter() - start
        if line != b"answered\n":
            raise RuntimeError(line.decode())
        # The first turn also pays for the page faults of a new process.
        return first, float(process.communicate(b"\n\n")[0].split()[-1])


def _ort_start(model: str, inputs: Inputs) -> float:
    """ONNX Runtime's load and first run in a fresh process, with its imports not counted."""
    command = [sys.executable, "-c", _ORT_START, model_path(model), str(THREADS)]
    return float(subprocess.check_output(command, input=pickle.dumps(inputs)))
