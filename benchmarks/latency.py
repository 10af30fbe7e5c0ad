"""Latency and error of each row of the suite, beside ONNX Runtime and OpenVINO."""

import statistics

import numpy as np
import onnx
from onnx import helper

import onnxkiln
from benchmarks import contest
from benchmarks.contest import ORT, OURS, PEERS, THREADS
from benchmarks.figures import ALL, Figure, geometric_mean
from benchmarks.suite import ROWS, VISION_ROWS, Inputs, model_path
from onnxkiln.check.compare import largest_error
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from onnxkiln.tools.bench.contenders import Run
from onnxkiln.tools.bench.race import open_peers

OVER_ORT, OVER_BEST = "speed over ORT", "speed over the faster peer"


def measure(key: str, quick: bool) -> list[Figure]:
    row = ROWS[key]
    inputs = row.inputs()
    with contest.load(row.model) as session:
        runs = {OURS: session.run, **peers(row.model, inputs)}
        times = contest.race(runs, inputs, quick)
        # A quantized model is held to its float32 original.
        samples = variations(inputs) if row.original else [inputs]
        found = errors(row.title, runs, samples, row.original or row.model, row.error_goal)
    best = min((name for name in times if name != OURS), key=lambda n: statistics.median(times[n]))
    goal = "at least 1.4" if row.original else "at least 1.15"
    return [
        *contest.milliseconds(row.title, times),
        contest.ratio(row.title, OVER_ORT, times[ORT], times[OURS], "at least 1"),
        contest.ratio(row.title, OVER_BEST, times[best], times[OURS], goal),
        *found,
    ]


def measure_vision(key: str, quick: bool) -> list[Figure]:
    row = VISION_ROWS[key]
    inputs = row.inputs()
    with contest.load(row.model) as session:
        times = contest.race({OURS: session.run, **peers(row.model, inputs)}, inputs, quick)
    best = min((name for name in times if name != OURS), key=lambda n: statistics.median(times[n]))
    goal = "at least 1.25, or 1.4 with VNNI" if row.original else "at least 1.35"
    speed = contest.ratio(row.title, OVER_BEST, times[best], times[OURS], goal)
    return [*contest.milliseconds(row.title, times), speed]


def summarize(figures: list[Figure]) -> list[Figure]:
    minilm = {row.title for row in ROWS.values() if row.model == "minilm"}
    mobile = {ROWS[key].title for key in ("mobilenet", "efficientnet", "mobilevit")}
    headline = {row.title for row in ROWS.values() if row.in_mean}
    return [
        *geometric_mean("MiniLM, mean", figures, minilm, OVER_ORT, "at least 1.2"),
        *geometric_mean("Mobile networks, mean", figures, mobile, OVER_BEST, "at least 1.7"),
        *geometric_mean(ALL, figures, headline, OVER_ORT, "at least 1.6"),
        *geometric_mean(ALL, figures, headline, OVER_BEST, "at least 1.6"),
    ]


def measure_delegated(quick: bool) -> list[Figure]:
    """MiniLM with an operator that only ONNX Runtime has, in the middle. It changes no value."""
    row, model = ROWS["minilm-1x128"], onnx.load(model_path("minilm"))
    nodes = model.graph.node
    weights = {tensor.name for tensor in model.graph.initializer}
    layers = [at for at, n in enumerate(nodes) if n.op_type == "MatMul" and n.input[1] in weights]
    middle = layers[len(layers) // 2]
    source, nodes[middle].input[0] = nodes[middle].input[0], "passed"
    nodes.insert(middle, helper.make_node("SampleOp", [source], ["passed"], domain="com.microsoft"))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    options = contest.options_for("minilm-delegated", target="auto")
    with contest.load("minilm") as whole, onnxkiln.load(model, **options) as mixed:
        assert mixed.target == "native" and mixed.report.delegated, mixed.report.fallback
        times = contest.race({"native": whole.run, "with a step": mixed.run}, row.inputs(), quick)
    kept = contest.ratio(row.title, "speed kept", *times.values(), "at least 0.9")
    return [*contest.milliseconds(row.title, times), kept]


def peers(model: str, inputs: Inputs, precision: str = "f32") -> dict[str, Run]:
    opened, absent = open_peers(model_path(model), inputs, THREADS, precision)
    for runtime, reason in absent.items():
        print(f"{PEERS[runtime]} takes no part for {model}: {reason}")
    return {PEERS[peer.runtime]: peer.run for peer in opened}


def variations(inputs: Inputs) -> list[Inputs]:
    """The error of a low precision moves by a third from input to input, so it needs several."""
    name, first = next(iter(inputs.items()))
    is_tokens = first.dtype == np.int64
    return [inputs | {name: first + n if is_tokens else np.roll(first, 7 * n)} for n in range(16)]


def errors(
    title: str, runs: dict[str, Run], samples: list[Inputs], source: str, goal: str
) -> list[Figure]:
    """Each runtime's distance from `source` on unoptimized ORT, over its largest value."""
    expected = list(map(Reference(read_model(model_path(source))).run, samples))
    return [
        Figure.of(
            title,
            f"{name} error",
            list(map(largest_error, map(run, samples), expected)),
            goal=goal if name == OURS else "",
        )
        for name, run in runs.items()
    ]
