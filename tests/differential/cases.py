"""A random graph with its inputs and the way to run it."""

import dataclasses
import random
from dataclasses import dataclass

import numpy as np
import onnx
from hypothesis import strategies
from onnx import helper

from onnxkiln.base.cpu import host_cpu, resolve_cpu
from tests.differential.sketch import Sketch, Value, captured
from tests.differential.steps import grow
from tests.support.native import ALL_CPUS

CPUS = [name for name in ALL_CPUS if resolve_cpu(name).runs_on(host_cpu())]


@dataclass(frozen=True, repr=False)
class Case:
    model: onnx.ModelProto
    known: dict[str, Value]  # Every value, as ONNX Runtime computed it node by node.
    cpu: str
    threads: int
    guarded: bool
    together: bool  # Whether both sets of inputs go through one call of run_many.

    @property
    def feeds(self):
        names = [x.name for x in self.model.graph.input]
        return [{name: self.known[name].arrays[run] for name in names} for run in range(2)]

    def with_graph(self, nodes, inputs, outputs):
        """This case with another graph, less all that its outputs do not need."""
        needed, kept = set(outputs), []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                kept.insert(0, node)
                needed.update(node.input, captured(node))
        graph = helper.make_graph(
            kept,
            "random",
            [x for x in inputs if x.name in needed],
            [self.known[name].info([None] * self.known[name].rank) for name in outputs],
            [weight for weight in self.model.graph.initializer if weight.name in needed],
        )
        opsets, version = self.model.opset_import, self.model.ir_version
        model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
        return dataclasses.replace(self, model=model)

    def __repr__(self):
        def describe(name):
            first, second = self.known[name].arrays
            if first.size <= 8 and second.size <= 8:
                return f"{name} = {first.tolist()} or {second.tolist()}"
            odd = "" if self.known[name].holds(np.isfinite) else ", not all finite"
            return f"{name}: {first.shape} or {second.shape}{odd}"

        lines = onnx.printer.to_text(self.model).splitlines()
        way = f"{self.cpu}, {self.threads} threads, {self.guarded=}, {self.together=}"
        inputs = map(describe, self.feeds[0])
        return "\n".join([*(line[:1200] for line in lines), *inputs, way])


def random_case(chance, cpu=None):
    g = Sketch(chance)
    grow(g, g.choose(1, 2, 2, 3, 3, 3, 4, 4, 6))
    if not any(value.name.startswith("t") for value in g.values):
        g.op("Neg", g.input([2]))
    made = [value.name for value in g.values if value.name.startswith("t")]
    read = {name for node in g.nodes for name in (*node.input, *captured(node))}
    ends = [name for name in made if name not in read][-3:]
    others = [g.choose(*g.values).name for _ in range(g.choose(0, 0, 1, 2))]
    outputs = list(dict.fromkeys([*ends, *others]))
    if g.opset >= 11 and g.one_in(25):
        outputs.append(g.sequence_of(g.known[outputs[0]]))
    case = Case(
        g.as_model(helper.make_graph([], "weights", [], [], g.weights)),
        g.known,
        cpu=cpu or g.choose(*CPUS),
        threads=g.choose(1, 2, 3),
        guarded=not g.one_in(4),
        together=g.one_in(4),
    )
    return case.with_graph(g.nodes, g.inputs, outputs)


def seeded_case(seed):
    """The same graph on every machine. Seeds take turns at the instruction sets of this one."""
    return random_case(random.Random(seed), CPUS[seed % len(CPUS)])


def cases():
    """A Hypothesis strategy. It shrinks by making the sketch's choices simpler."""
    return strategies.randoms(use_true_random=False).map(random_case)
