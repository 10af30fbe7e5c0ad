"""What the library's streams need to know of a model's state, worked out as Python's are."""

from typing import NamedTuple

from onnxkiln.base.state import first_shape
from onnxkiln.graph.conventions import usual_pairs
from onnxkiln.targets.manifest import Interface


class Size(NamedTuple):
    """Axis `number` of an input or, if `input` is -1, the size `number` itself."""

    input: int
    number: int


class State(NamedTuple):
    input: int
    output: int
    axis: int  # The axis that a step appends to, or -1.
    has_placeholder: int  # 1 if an empty output leaves the state as it is.
    first_shape: list[Size]


def find_states(interface: Interface) -> list[State]:
    inputs, outputs = interface.inputs, interface.outputs
    pairs = usual_pairs(inputs, outputs, interface.state.appends)
    places = {spec.name: place for place, spec in enumerate(inputs)}
    axes = {append.input: append.axis for append in interface.state.appends}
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
            batch = ~0 if known else 1
            shape = first_shape(inputs[places[name]], output, interface.state, named, batch)
            sizes = [known[~size][0] if size < 0 else Size(-1, size) for size in shape]
            has_placeholder = int(output.name in interface.state.placeholders)
            states.append(State(places[name], place, axes.get(name, -1), has_placeholder, sizes))
    return states
