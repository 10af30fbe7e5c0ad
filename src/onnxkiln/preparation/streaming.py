"""Runs a decoder as its streams do, to check the entry point that they use."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxkiln.base.decoder import DecoderSpec, step_input
from onnxkiln.base.errors import InputError
from onnxkiln.base.runner import Request, Runner
from onnxkiln.base.specs import Array
from onnxkiln.base.state import first_state
from onnxkiln.engine.program import Program
from onnxkiln.graph.conventions import usual_pairs
from onnxkiln.targets.manifest import Interface

# The last step has enough tokens for the kernels of a prompt, and the others for those of decoding.
_CUTS = (1, 3, 12)

Tensors = Mapping[str, Array]


def run_in_place(
    program: Runner, interface: Interface, request: Request, threads: int
) -> dict[str, Array]:
    """Answer an ordinary request by appending to its KV caches in place, if that is possible."""
    assert isinstance(program, Program)
    pairs = {append.output: append.input for append in interface.state.appends}
    inputs, outputs = dict(request.inputs), interface.outputs
    halved = interface.in_place.halved if interface.in_place else ()
    window = interface.in_place.window if interface.in_place else None
    usual = usual_pairs(interface.inputs, outputs, interface.state.appends)
    others = {*halved, *(window.axes if window else ())}
    pairs |= {output: name for output, name in usual.items() if name in others}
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
    if halved:  # The stream keeps them, and drops the empty outputs that stand for them.
        ordinary = program.run(request, threads)
        answer |= {output: ordinary[output] for output, name in pairs.items() if name in halved}
    caches = stream.arrays()
    return {
        spec.name: answer[spec.name]
        if spec.name in answer
        else caches[pairs[spec.name]].astype(spec.dtype)
        for spec in outputs
    }


def is_cut_invariant(
    run: Callable[[Tensors], Tensors], interface: Interface, decoder: DecoderSpec
) -> bool:
    """Whether a text in several steps gets the very bits that it gets in one.

    The kernels are written so. A model may still not be, as when it quantizes all of a step's
    positions with one scale.
    """
    specs, layout = {spec.name: spec for spec in interface.inputs}, interface.state
    tokens = np.random.default_rng(0).integers(0, decoder.vocabulary or 2, (1, _CUTS[-1]))

    def steps(ends: Sequence[int]) -> list[dict[str, Array]]:
        """The state and the last logits after each step."""
        results: list[dict[str, Array]] = []
        state: Tensors = {}
        for start, end in zip([0, *ends], ends, strict=False):
            roles, new = decoder.roles.items(), tokens[:, start:end]
            given = {name: step_input(specs[name], role, new, start) for name, role in roles}
            given |= state
            given |= first_state(interface.inputs, interface.outputs, decoder.state, layout, given)
            answer = run(given)
            state = {name: answer[output] for output, name in decoder.state.items()}
            logits = answer[str(decoder.logits)]
            results.append({**state, "": logits.reshape(-1, logits.shape[-1])[-1]})
        return results

    try:
        (first, *_, last), (whole,) = steps(_CUTS), steps(_CUTS[-1:])
    except InputError:
        return False
    # A state that grows but is no plain append is a sliding window. Where its keys lie, and so the
    # order of a sum, would depend on the cuts in a longer text than this one.
    appended = {append.input for append in layout.appends}
    return all(
        np.array_equal(last[name], value) and (name in appended or first[name].shape == value.shape)
        for name, value in whole.items()
    )
