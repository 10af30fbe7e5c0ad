"""bf16 against OpenVINO's bf16, and int8 against ONNX Runtime on a quantized model."""

from benchmarks import contest
from benchmarks.contest import OPENVINO, ORT, OURS, THREADS
from benchmarks.figures import ALL, Figure, geometric_mean
from benchmarks.latency import errors, variations
from benchmarks.sections import BF16_ROWS
from benchmarks.suite import ROWS, Row, model_path
from onnxkiln.tools.bench.contenders import Run, open_onnxruntime, open_openvino

OVER_OPENVINO = "speed over OpenVINO"

# The errors are reported, not bounded: OpenVINO keeps no layer in float32 to meet a tolerance.
ANY_ERROR = float("inf")


def measure_bf16(key: str, quick: bool) -> list[Figure]:
    row = ROWS[key]
    peer = open_openvino(str(model_path(row.model)), threads=THREADS, precision="bf16")
    return _against(row, "bf16", OPENVINO, peer, "", "at most OpenVINO's", quick)


def summarize_bf16(figures: list[Figure]) -> list[Figure]:
    titles = {ROWS[key].title for key in BF16_ROWS if ROWS[key].in_mean}
    return geometric_mean(ALL, figures, titles, OVER_OPENVINO, "at least 1.1")


def measure_int8(key: str, quick: bool) -> list[Figure]:
    peer = open_onnxruntime(str(model_path("minilm-int8")), threads=THREADS)
    return _against(ROWS[key], "int8", ORT, peer, "at least 1.3", "below ORT's", quick)


def _against(
    row: Row, precision: str, name: str, peer: Run, speed_goal: str, error_goal: str, quick: bool
) -> list[Figure]:
    inputs = row.inputs()
    with contest.load(row.model, precision=precision, tolerance=ANY_ERROR) as session:
        if session.report.precision != precision:
            raise RuntimeError(f"the model stayed in float32: {session.report.warnings}")
        runs = {OURS: session.run, name: peer}
        times = contest.race(runs, inputs, quick)
        return [
            *contest.milliseconds(row.title, times),
            contest.ratio(row.title, f"speed over {name}", times[name], times[OURS], speed_goal),
            *errors(row.title, runs, variations(inputs), row.model, error_goal),
        ]
