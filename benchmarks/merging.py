"""Models with hundreds of small inputs, with and without `--merge-inputs`."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import onnx

import onnxkiln
from benchmarks import contest
from benchmarks.contest import ORT, THREADS
from benchmarks.figures import Figure
from onnxkiln.check.compare import largest_error
from onnxkiln.tools.bench.contenders import open_onnxruntime
from tests.support.many_inputs import LARGE, SMALL, recommender, recommender_inputs
from tests.support.webgpu import software_gpu

# Each model, and the speed to reach over ORT.
MODELS = {"63-inputs": (SMALL, "at least 1"), "702-inputs": (LARGE, "at least 1.5")}


def measure(key: str, quick: bool) -> list[Figure]:
    """Every contender is called by the original names."""
    widths, goal = MODELS[key]
    model, inputs = recommender(widths), recommender_inputs(widths)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        onnx.save(model, folder / "unmerged.onnx")
        onnxkiln.optimize(folder / "unmerged.onnx", folder / "merged.onnx", merge_inputs=True)
        runs = {ORT: open_onnxruntime(str(folder / "unmerged.onnx"), threads=THREADS)}
        for target, label in {"native": "native", "ort": "ort", "webgpu": _adapter()}.items():
            for form in ("merged", "unmerged"):
                options = contest.options_for("merging", target=target, require_device=True)
                try:
                    session = onnxkiln.load(folder / f"{form}.onnx", **options)
                except onnxkiln.DeviceError as error:
                    print(f"{target} takes no part: {error}")
                    break
                runs[f"{label}, {form}"] = stack.enter_context(session).run
        times = contest.race(runs, inputs, quick)
        errors = {name: largest_error(run(inputs), runs[ORT](inputs)) for name, run in runs.items()}
    figures = []
    for name in runs:
        title, own_goal = f"{len(inputs)} inputs, {name}", goal if name == "native, merged" else ""
        figures += [
            *contest.milliseconds(title, {"latency": times[name]}),
            contest.ratio(title, "speed over ORT", times[ORT], times[name], own_goal),
            Figure(title, "error", errors[name]),
        ]
    return figures


def _adapter() -> str:
    """Choose the software adapter of the tests where it is installed, and say so in the row."""
    try:
        software_gpu()
    except AssertionError:
        return "webgpu"
    return "webgpu (software adapter)"
