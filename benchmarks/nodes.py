"""Nodes left by the portable clean-up and by onnxslim, with those of subgraphs."""

import time

import onnx
import onnxslim

from benchmarks.figures import Figure
from benchmarks.suite import MODELS, model_path
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.io.validate import node_protos
from onnxkiln.graph.nodes import count_nodes
from onnxkiln.graph.passes.pipeline import clean_up


def measure(quick: bool = False) -> list[Figure]:
    return [figure for name in (["minilm"] if quick else MODELS) for figure in _compare(name)]


def _compare(name: str) -> list[Figure]:
    model = read_model(model_path(name))
    before, start = count_nodes(model), time.perf_counter()
    clean_up(model)
    seconds = time.perf_counter() - start
    slimmed = onnxslim.slim(onnx.load(model_path(name)))
    return [
        Figure(name, "source", before),
        Figure(name, "onnxslim", sum(1 for _ in node_protos(slimmed.graph.node))),
        Figure(name, "onnxkiln", count_nodes(model), goal="at most as many as onnxslim"),
        Figure(name, "clean-up", seconds, "s"),
    ]
