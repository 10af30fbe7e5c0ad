"""The time and memory that a first preparation takes."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import contest
from benchmarks.decoders import export_folder
from benchmarks.figures import Figure
from benchmarks.suite import model_path

MEGABYTE = 10**6
DECODERS = {"billion-q4": ("A billion parameters", 10), "8b-q4": ("Llama 3 8B's shape", 60)}


def measure(model: str, quick: bool) -> list[Figure]:
    """Once a model: this is long beside its noise. It leaves the model prepared for the rest."""
    path, cache = model_path(model), contest.options_for(model)["cache_dir"]
    shutil.rmtree(cache, ignore_errors=True)
    seconds, peak = prepare(path, cache)
    weights = sum(file.stat().st_size for file in path.parent.iterdir())
    allowed = 3 * weights + 500 * MEGABYTE
    return [
        Figure(model, "time", seconds, "s", goal=f"at most {15 if model == 'minilm' else 60}"),
        Figure(model, "weights", weights / MEGABYTE, "MB"),
        Figure(model, "peak memory", peak / MEGABYTE, "MB"),
        Figure(model, "of 3 × weights + 500 MB", 100 * peak / allowed, "%", goal="at most 100"),
    ]


def measure_decoder(name: str, quick: bool) -> list[Figure]:
    """A 4-bit decoder with random weights. The larger needs 10 GB of disk and 7 GB of memory."""
    if quick and name != "billion-q4":
        return []
    folder = export_folder(name)
    size = sum(file.stat().st_size for file in folder.iterdir())
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as cache:
        seconds, peak = prepare(folder / "model.onnx", Path(cache))
    title, most_seconds = DECODERS[name]
    return [
        Figure(title, "file", size / MEGABYTE, "MB"),
        Figure(title, "time", seconds, "s", goal=f"at most {most_seconds}"),
        Figure(title, "peak memory", peak / MEGABYTE, "MB"),
        Figure(title, "over the file", peak / size, "×", goal="at most 1.5"),
    ]


def measure_growth(quick: bool) -> list[Figure]:
    """Ten times the nodes should take at most ten times as long."""
    counts = (5, 50) if quick else (150, 1500)
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        for blocks in counts:
            onnx.save(residual_chain(blocks), path := Path(folder, f"{blocks}.onnx"))
            seconds.append(prepare(path, Path(folder, "cache"))[0])
    figures = [
        Figure(f"{5 * n} nodes", "time", t, "s") for n, t in zip(counts, seconds, strict=True)
    ]
    growth = seconds[1] / seconds[0]
    return [*figures, Figure(figures[1].row, "growth", growth, "×", goal="at most 10")]


def prepare(path: Path, cache: Path) -> tuple[float, int]:
    """The seconds that the command takes, and the most bytes that one of its processes held.

    Those bytes include the pages of mapped files.
    """
    command = ["-m", "onnxkiln", "prepare", path, "--target", "native", "--cache-dir", cache]
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"preparing {path} failed")
    return time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def residual_chain(blocks: int, width: int = 64) -> onnx.ModelProto:
    """Blocks of five nodes, each with weights of its own."""
    rng = np.random.default_rng(0)
    nodes, weights = [], {}
    for n in range(blocks):
        weights[f"w{n}"] = rng.standard_normal((width, width), np.float32) / width
        weights[f"b{n}"] = rng.uniform(0.9, 1.1, width).astype(np.float32)
        nodes += [
            helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"product{n}"]),
            helper.make_node("Add", [f"product{n}", f"b{n}"], [f"dense{n}"]),
            helper.make_node("Tanh", [f"dense{n}"], [f"active{n}"]),
            helper.make_node("Add", [f"active{n}", f"x{n}"], [f"sum{n}"]),
            helper.make_node("LayerNormalization", [f"sum{n}", f"b{n}"], [f"x{n + 1}"]),
        ]
    first, last = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["batch", width])
        for n in (0, blocks)
    )
    initializers = [numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "chain", [first], [last], initializers)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
