"""If, Loop and Scan."""

from collections.abc import Sequence

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.containers import branch, is_container
from onnxkiln.compiler.lowering.driver import Subgraph
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.control import Body, repeat
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.maths import scalar
from onnxkiln.compiler.tensor.movement import move_axis, reshape, squeeze, take
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import size
from onnxkiln.engine.plan import LARGEST_SIZE
from onnxkiln.graph.operators.shape_rules import normalize_axis
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim

_Turn = tuple[Dim, list[Tensor], list[Tensor]]


@lowers("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Tensor]:
    return branch(size(condition), then_branch, else_branch)


@lowers("Loop")
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *initial: Tensor, body: Subgraph
) -> list[Tensor]:
    def turn(number: Dim, carried: Sequence[Tensor]) -> _Turn:
        results = body(
            _as_declared(scalar(number), body, 0), _as_declared(constant(True), body, 1), *carried
        )
        if len(results) <= len(carried):
            raise ModelError("the body must give a condition and each carried value")
        return size(results[0]), results[1 : 1 + len(carried)], results[1 + len(carried) :]

    turns = LARGEST_SIZE if limit is None else dims.clamp(size(limit), 0, LARGEST_SIZE)
    unchanged = [body.passes_on(2 + n, 1 + n) for n in range(len(initial))]
    return _repeat(turns, 1 if condition is None else size(condition), initial, unchanged, turn)


def _as_declared(x: Tensor, body: Subgraph, index: int) -> Tensor:
    """The standard makes a turn's number and condition scalars. Many bodies take them as lists."""
    shapes = [value.shape for value in body.graph.inputs[index : index + 1]]
    return reshape(x, [1]) if shapes and shapes[0] is not None and len(shapes[0]) else x


@lowers("Scan", since=9)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    if not 0 < num_scan_inputs <= len(inputs):
        raise ModelError(f"{num_scan_inputs} of {len(inputs)} inputs cannot be scanned")
    states = len(inputs) - num_scan_inputs
    scanned = [
        _oriented(move_axis(x, normalize_axis(axis, x.rank), 0), backward)
        for x, axis, backward in _each(inputs[states:], scan_input_axes, scan_input_directions)
    ]

    def turn(number: Dim, carried: Sequence[Tensor]) -> _Turn:
        results = body(*carried, *(_row(x, number) for x in scanned))
        return 1, results[:states], results[states:]

    unchanged = [body.passes_on(n, n) for n in range(states)]
    results = _repeat(_common_length(scanned), 1, inputs[:states], unchanged, turn)
    return results[:states] + [
        move_axis(_oriented(y, backward), 0, normalize_axis(axis, y.rank))
        for y, axis, backward in _each(results[states:], scan_output_axes, scan_output_directions)
    ]


@lowers("Scan", since=8)
def scan_of_batches(
    lengths: Tensor | None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Tensor]:
    if lengths is not None:
        raise UnsupportedError("sequence_lens is not supported")

    def turn(number: Dim, _: Sequence[Tensor]) -> _Turn:
        rows = (_row(x, number) for x in inputs)
        return (
            1,
            [],
            scan(
                *rows, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions
            ),
        )

    return repeat(_common_length(inputs), 1, [], turn)


def _repeat(
    limit: Dim, going: Dim, initial: Sequence[Tensor], unchanged: Sequence[bool], turn: Body
) -> list[Tensor]:
    """Carry only what changes. TensorFlow hands even its weights on from turn to turn."""
    changing = [n for n, same in enumerate(unchanged) if not same]

    def with_the_rest(carried: Sequence[Tensor]) -> list[Tensor]:
        new = dict(zip(changing, carried, strict=True))
        return [new.get(n, x) for n, x in enumerate(initial)]

    def lean_turn(number: Dim, carried: Sequence[Tensor]) -> _Turn:
        again, following, stacked = turn(number, with_the_rest(carried))
        if any(map(is_container, (*following, *stacked))):
            raise UnsupportedError("its body cannot give a sequence or an optional value")
        if len(following) < len(initial):
            raise ModelError("the body must give each carried value")
        return again, [following[n] for n in changing], list(stacked)

    results = repeat(limit, going, [initial[n] for n in changing], lean_turn)
    return with_the_rest(results[: len(changing)]) + results[len(changing) :]


def _each(
    tensors: Sequence[Tensor], axes: Sequence[int], directions: Sequence[int]
) -> list[tuple[Tensor, int, int]]:
    axes, directions = axes or [0] * len(tensors), directions or [0] * len(tensors)
    if not len(tensors) == len(axes) == len(directions):
        raise ModelError("there must be one axis and one direction for each scanned tensor")
    return list(zip(tensors, axes, directions, strict=True))


def _common_length(tensors: Sequence[Tensor]) -> Dim:
    length, *others = (x.shape[normalize_axis(0, x.rank)] for x in tensors)
    for other in others:
        length = guards().equal(length, other, "scanned axes have the sizes {} and {}")
    return length


def _oriented(x: Tensor, backward: int) -> Tensor:
    return take(x, 0, x.shape[0] - 1, x.shape[0], -1) if backward else x


def _row(x: Tensor, number: Dim) -> Tensor:
    return squeeze(take(x, 0, number, 1), 0)
