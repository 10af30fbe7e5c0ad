"""Models with hundreds of small inputs, with and without `--merge-inputs`."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxkiln
from benchmarks import contest
from benchmarks.contest import ORT, THREADS
from benchmarks.figures import Figure
from benchmarks.suite import Inputs
from onnxkiln.check.compare import largest_error
from onnxkiln.tools.bench_contenders import open_onnxruntime

ROWS = 512

# The widths of the inputs that each of the two Concats joins, and the speed to reach over ORT.
MODELS = {
    "63-inputs": (([1] * 60, [5] * 2 + [50]), "at least 1"),
    "702-inputs": (([1] * 600, [5] * 100 + [50] * 2), "at least 1.5"),
}


def measure(key: str, quick: bool) -> list[Figure]:
    """Every contender is called by the original names."""
    widths, goal = MODELS[key]
    model, inputs = recommender(widths)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        onnx.save(model, folder / "unmerged.onnx")
        onnxkiln.optimize(folder / "unmerged.onnx", folder / "merged.onnx", merge_inputs=True)
        runs = {ORT: open_onnxruntime(str(folder / "unmerged.onnx"), threads=THREADS)}
        for target in ("native", "ort", "webgpu"):
            for form in ("merged", "unmerged"):
                options = contest.options_for("merging", target=target, require_device=True)
                try:
                    session = onnxkiln.load(folder / f"{form}.onnx", **options)
                except onnxkiln.DeviceError as error:
                    print(f"{target} takes no part: {error}")
                    break
                runs[f"{target}, {form}"] = stack.enter_context(session).run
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


def recommender(widths: tuple[list[int], ...]) -> tuple[onnx.ModelProto, Inputs]:
    """Each group of inputs is joined and multiplied by a weight, and the products are added."""
    rng = np.random.default_rng(0)
    nodes, weights, inputs = [], [], {}
    for n, group in enumerate(widths):
        members = {
            f"feature_{n}_{place}": rng.standard_normal((ROWS, width), np.float32)
            for place, width in enumerate(group)
        }
        inputs |= members
        weight = rng.standard_normal((sum(group), 512), np.float32)
        weights.append(numpy_helper.from_array(weight, f"weight_{n}"))
        nodes += [
            helper.make_node("Concat", list(members), [f"joined_{n}"], axis=1),
            helper.make_node("MatMul", [f"joined_{n}", f"weight_{n}"], [f"product_{n}"]),
        ]
    nodes.append(helper.make_node("Add", ["product_0", "product_1"], ["scores"]))
    shapes = {name: array.shape for name, array in inputs.items()} | {"scores": (ROWS, 512)}
    *takes, gives = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in shapes.items()
    )
    graph = helper.make_graph(nodes, "recommender", takes, [gives], weights)
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets), inputs
