"""The native engine without the cache, the child process or any fallback."""

import numpy as np

from onnxkiln.base.cpu import host_cpu, resolve_cpu
from onnxkiln.base.formats import Format, Precision
from onnxkiln.base.runner import Request
from onnxkiln.compiler.build import compile_and_open
from onnxkiln.compiler.select.formats import why_unavailable
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.support.models import assert_close, ort_answer

ALL_CPUS = [
    "x86-64-v3",
    "x86-64-v3-vnni",
    "x86-64-v4",
    "x86-64-v4-bf16",
    "armv8-a",
    "armv8.6-a",
]
_RUNNABLE = [name for name in ALL_CPUS if resolve_cpu(name).runs_on(host_cpu())]
# The least and the best that this machine can execute.
RUNNABLE_CPUS = list(dict.fromkeys([_RUNNABLE[0], _RUNNABLE[-1]]))
INTEGER_TILE = "tile_int8"


def has_format(name, cpu=None):
    return why_unavailable(Format(name), resolve_cpu(cpu)) is None


class Native:
    """Its layers get the formats that `load` would try first."""

    def __init__(self, model, cpu=None, precision="f32"):
        graph = read_model(model)
        clean_up(graph, portable=False)
        self.program, self.compilation = compile_and_open(
            graph, resolve_cpu(cpu), Precision(precision)
        )
        formats = self.compilation.formats
        self.narrowed = [name for name in formats if formats[name] != "f32"]

    def run(self, inputs, threads=2):
        return self.program.run(request(inputs), threads)

    def kernels(self, inputs):
        """The template of each step of a run, in order."""
        steps = self.program.profile(request(inputs), 1)
        return [step.kernel.partition("_")[0] for step in steps]


def request(inputs, **options):
    maps = {name: x for name, x in inputs.items() if isinstance(x, dict | list)}
    arrays = {name: np.require(x, None, "CA") for name, x in inputs.items() if name not in maps}
    return Request(arrays | maps, **options)


def agrees(model, *feeds, cpu=None, tolerance=1e-5):
    """Compile once, and compare with unoptimized ORT on each set of inputs."""
    native = Native(model, cpu)
    for inputs in feeds:
        assert_close(native.run(inputs), ort_answer(model, inputs), tolerance)
    return native
