"""Runs a decoder as its streams do, so that the check covers the entry point that they use."""

from onnxkiln.base.errors import InputError
from onnxkiln.base.runner import Request, Runner
from onnxkiln.base.specs import Array
from onnxkiln.engine.program import Program
from onnxkiln.targets.manifest import Interface


def run_in_place(
    program: Runner, interface: Interface, request: Request, threads: int
) -> dict[str, Array]:
    """Answer an ordinary request by appending to its KV caches in place, if that is possible."""
    assert isinstance(program, Program)
    pairs = {append.output: append.input for append in interface.state.appends}
    inputs, outputs = dict(request.inputs), interface.outputs
    stream = program.open_stream(
        interface.inputs, outputs, pairs, interface.state, interface.in_place
    )
    if stream is None:
        return program.run(request, threads)
    caches = {name: inputs.pop(name) for name in pairs.values() if name in inputs}
    step = Request(inputs, [spec.name for spec in outputs if spec.name not in pairs])
    try:
        answer = program.run(stream.begin(step, caches, may_append=True), threads)
    except InputError:
        return program.run(request, threads)
    caches = stream.arrays()
    return {
        spec.name: caches[pairs[spec.name]].astype(spec.dtype)
        if spec.name in pairs
        else answer[spec.name]
        for spec in outputs
    }
