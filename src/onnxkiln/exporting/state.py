"""What the library's streams need to know of a model's state, worked out as Python's are."""

from typing import NamedTuple

from onnxkiln.base.state import first_shape, usual_pairs
from onnxkiln.targets.manifest import Interface


class Size(NamedTuple):
    """Axis `number` of an input or, if `input` is -1, the size `number` itself."""

    input: int
    number: int


class State(NamedTuple):
    input: int
    output: int
    axis: int  # The axis that a step appends to, or -1.
    first_shape: list[Size]


def find_states(interface: Interface) -> list[State]:
    inputs, outputs = interface.inputs, interface.outputs
    pairs = usual_pairs(inputs, outputs, interface.appends)
    places = {spec.name: place for place, spec in enumerate(inputs)}
    appends = {append.input: append for append in interface.appends}
    # Each axis of the other inputs goes through `first_shape` as a negative number of its own.
    known = [
        (Size(places[spec.name], axis), size)
        for spec in inputs
        if spec.name not in pairs.values() and not spec.optional
        for axis, size in enumerate(spec.shape or ())
    ]
    named = {size: ~code for code, (_, size) in enumerate(known) if isinstance(size, str)}
    states = []
    for place, output in enumerate(outputs):
        if (name := pairs.get(output.name)) is not None:
            append, batch = appends.get(name), ~0 if known else 1
            shape = first_shape(inputs[places[name]], output, append, named, batch)
            sizes = [known[~size][0] if size < 0 else Size(-1, size) for size in shape]
            states.append(State(places[name], place, append.axis if append else -1, sizes))
    return states
