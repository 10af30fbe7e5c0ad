"""RNN, GRU and LSTM.

The input's share of the gates is one product for all steps, and only the state's share is in the
loop. Both directions go through that loop together, as the batch of one product.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.operators.activations import (
    elu,
    hard_sigmoid,
    leaky_relu,
    relu,
    softplus,
    softsign,
    thresholded_relu,
)
from onnxkiln.compiler.lowering.operators.matmul import matmul
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.control import repeat
from onnxkiln.compiler.tensor.core import Computed, Tensor, View
from onnxkiln.compiler.tensor.expr import INT64, Expr, Op, guarded
from onnxkiln.compiler.tensor.maths import (
    cast,
    clip,
    generate,
    positions,
    reduce,
    sigmoid,
    tanh,
    where,
)
from onnxkiln.compiler.tensor.movement import (
    full,
    move_axis,
    pad,
    reshape,
    take,
    unsqueeze,
    with_shape,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import size
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape
from onnxkiln.sizes.guards import ShapeError

Activation = Callable[[Tensor], Tensor]
# From the input's share of the gates and the states, to the next states. All are
# `[direction, batch, feature]`, and the first state is the output.
Cell = Callable[[Tensor, Sequence[Tensor]], Sequence[Tensor]]


def _affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return alpha * x + beta


def _scaled_tanh(x: Tensor, *, alpha: float = 1.0, beta: float = 1.0) -> Tensor:
    return alpha * tanh(beta * x)


# Each activation by its name in lower case, and how many of alpha and beta it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "affine": (_affine, 2),
    "elu": (elu, 1),
    "hardsigmoid": (hard_sigmoid, 2),
    "leakyrelu": (leaky_relu, 1),
    "relu": (relu, 0),
    "scaledtanh": (_scaled_tanh, 2),
    "sigmoid": (sigmoid, 0),
    "softplus": (softplus, 0),
    "softsign": (softsign, 0),
    "tanh": (tanh, 0),
    "thresholdedrelu": (thresholded_relu, 1),
}


def _activations(
    names: Sequence[str], directions: int, alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """One function for each role. Each name uses up an alpha and a beta only if it takes them."""
    unused = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ModelError(f"activation {name!r} is not valid")
        function, count = _ACTIVATIONS[name.lower()]
        keywords = {key: left.pop(0) for key, left in list(unused.items())[:count] if left}
        functions.append(functools.partial(function, **keywords))
    roles = len(names) // directions
    if directions == 1 or (names[:roles] == names[roles:] and not (alphas or betas)):
        return functions[:roles]

    def by_direction(first: Activation, second: Activation) -> Activation:
        return lambda x: where(positions(x.shape, 0) < 1, first(x), second(x))

    return list(map(by_direction, functions[:roles], functions[roles:]))


@dataclass(frozen=True)
class _Layer:
    """What the three operators have in common."""

    direction: str
    batch_first: bool
    hidden: Dim
    threshold: float | None
    activations: Sequence[Activation]
    x: Tensor  # [step, batch, feature]
    weights: Tensor  # [direction, gate * hidden, feature]
    recurrence: Tensor  # [direction, hidden, gate * hidden]
    biases: tuple[Tensor, Tensor]  # The input's and the state's: [direction, 1, gate * hidden]
    lengths: Tensor | None

    @property
    def directions(self) -> Dim:
        return self.weights.shape[0]

    def gates(self, x: Tensor, first: int, count: int = 1) -> Tensor:
        return take(x, x.rank - 1, first * self.hidden, count * self.hidden)

    def activate(self, role: int, x: Tensor) -> Tensor:
        limit = self.threshold
        return self.activations[role](x if limit is None else clip(x, -limit, limit))

    def run(self, cell: Cell, bias: Tensor, *initial: Tensor | None) -> list[Tensor]:
        """The output of every step, and then the last of each state."""
        steps = self.x.shape[0]
        lengths, longest = (None, steps) if self.lengths is None else self._checked(self.lengths)
        if lengths is None or steps == 1:
            output, *last = self._run_all(cell, bias, initial, lengths)
        else:  # Steps that are padding in every row are not taken.
            longest = dims.minimum(dims.maximum(longest, 0), steps)
            shorter = replace(self, x=take(self.x, 0, 0, longest))
            output, *last = shorter._run_all(cell, bias, initial, lengths)
            output = pad(output, [(0, steps - longest), (0, 0), (0, 0), (0, 0)])
        if self.batch_first:
            return [move_axis(output, 2, 0), *(move_axis(state, 1, 0) for state in last)]
        return [output, *last]

    def _run_all(
        self, cell: Cell, bias: Tensor, initial: Sequence[Tensor | None], lengths: Tensor | None
    ) -> list[Tensor]:
        steps, batch, features = self.x.shape
        directions, columns = self.weights.shape[:2]
        weights = move_axis(reshape(self.weights, [directions * columns, features]), 0, 1)
        shares = matmul(self.x, weights) + reshape(bias, [directions * columns])
        shares = reshape(shares, [steps, batch, directions, columns])
        states = [self._initial(state) for state in initial]

        def turn(number: Dim, old: Sequence[Tensor]) -> tuple[Dim, Sequence[Tensor], list[Tensor]]:
            def place(at: Shape) -> Shape:
                return self._step(number, at[0]), at[1], at[0], at[2]

            share = View(shares, [directions, batch, columns], place)
            if lengths is None:
                new = cell(share, old)
                return 1, new, [new[0]]
            live = generate([directions, 1, 1], lambda at: self._step(number, at[0])) < lengths
            new = cell(share, old) if steps == 1 else _up_to_last_live_row(cell, live, share, old)
            kept = [where(live, *pair) for pair in zip(new, old, strict=True)]
            return 1, kept, [where(live, new[0], 0)]

        if steps == 1:
            _, last, (only,) = turn(0, states)
            turns = unsqueeze(only, 0)
        else:
            *last, turns = repeat(steps, 1, states, turn)
        if lengths is not None:
            last = [where(lengths > 0, state, 0) for state in last]
        return [View(turns, turns.shape, lambda at: (self._step(at[0], at[1]), *at[1:])), *last]

    def _step(self, turn: Dim, direction: Dim) -> Dim:
        """The step that a direction takes at a turn of the loop, and also the other way round."""
        backward = 1 if self.direction == "reverse" else direction
        return turn + backward * (self.x.shape[0] - 1 - 2 * turn)

    def _initial(self, state: Tensor | None) -> Tensor:
        shape = (self.directions, self.x.shape[1], self.hidden)
        if state is None:
            return full(shape, 0, self.x.dtype)
        moved = move_axis(state, 0, 1) if self.batch_first and state.rank == 3 else state
        return with_shape(moved, shape, "an initial state")

    def _checked(self, lengths: Tensor) -> tuple[Tensor, Dim]:
        """The lengths as a column, and the greatest of them."""
        steps, batch, _ = self.x.shape
        lengths = cast(with_shape(lengths, [batch], "sequence_lens"), INT64)
        message = "a sequence length of {} is more than the {} steps"
        longest = size(reduce(Op.MAX, lengths, [0]))
        guards().ordered(longest, steps, message)
        message = "a sequence length of {1} is not valid"
        guards().ordered(0, size(reduce(Op.MIN, lengths, [0])), message)
        return unsqueeze(lengths, 1), longest


def _up_to_last_live_row(
    cell: Cell, live: Tensor, share: Tensor, states: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Later rows get zeros. That spares all padding if the longest rows come first, as is usual."""
    batch = share.shape[1]
    ends = where(live, positions(live.shape, 1) + 1, 0)
    count = dims.clamp(size(reduce(Op.MAX, ends, [0, 1])), 0, batch)
    share, *states = (take(x, 1, 0, count) for x in (share, *states))
    return [pad(new, [(0, 0), (0, batch - count), (0, 0)]) for new in cell(share, states)]


def _layer(
    gates: int,
    usual_activations: Sequence[str],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    activation_alpha: Sequence[float],
    activation_beta: Sequence[float],
    activations: Sequence[str],
    threshold: float | None,
    direction: str,
    hidden_size: int | None,
    layout: int,
) -> _Layer:
    x, weights, recurrence, bias, lengths = inputs
    if direction not in ("forward", "reverse", "bidirectional") or layout not in (0, 1):
        raise ModelError(f"direction {direction!r} with layout {layout} is not valid")
    if (x.rank, recurrence.rank) != (3, 3) or x.dtype.kind != "f":
        raise ShapeError("the input and the weights must be floats of rank 3")
    directions = 2 if direction == "bidirectional" else 1
    hidden = recurrence.shape[2] if hidden_size is None else hidden_size
    columns, roles = gates * hidden, len(usual_activations)
    names = list(activations or [*usual_activations] * directions)[: roles * directions]
    if len(names) < roles * directions:
        raise ModelError(f"{roles * directions} activations are needed, not {len(names)}")
    if bias is None:
        bias = full([directions, 2 * columns], 0, x.dtype)
    bias = unsqueeze(with_shape(bias, [directions, 2 * columns], "B"), 1)
    return _Layer(
        direction,
        bool(layout),
        hidden,
        threshold,
        _activations(names, directions, activation_alpha, activation_beta),
        move_axis(x, 0, 1) if layout else x,
        with_shape(weights, [directions, columns, x.shape[2]], "W"),
        move_axis(with_shape(recurrence, [directions, columns, hidden], "R"), 1, 2),
        (take(bias, 2, 0, columns), take(bias, 2, columns, columns)),
        lengths,
    )


@lowers("RNN", since=7)
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    layer = _layer(1, ["Tanh"], (x, weights, recurrence, bias, lengths), *options)

    def cell(share: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        return [layer.activate(0, matmul(states[0], layer.recurrence) + share)]

    return layer.run(cell, layer.biases[0] + layer.biases[1], initial)


@lowers("GRU", since=7)
def gru(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    layer = _layer(3, ["Sigmoid", "Tanh"], (x, weights, recurrence, bias, lengths), *options)
    gates, (input_bias, state_bias) = layer.gates, layer.biases

    def cell(share: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        (state,) = states

        def recur(source: Tensor, first: int, count: int) -> Tensor:
            product = matmul(source, gates(layer.recurrence, first, count))
            return product + gates(state_bias, first, count)

        own = recur(state, 0, 3 if linear_before_reset else 2)
        update, reset = (layer.activate(0, gates(share, n) + gates(own, n)) for n in (0, 1))
        remembered = reset * gates(own, 2) if linear_before_reset else recur(reset * state, 2, 1)
        candidate = layer.activate(1, gates(share, 2) + remembered)
        return [(1 - update) * candidate + update * state]

    return layer.run(cell, input_bias, initial)


def _first_columns(count: Dim, first: Tensor, rest: Tensor) -> Tensor:
    """So many columns of `first`, and the others of `rest`.

    As one tensor, all the gates are the product's epilogue, which threads share.
    """

    def define(index: Shape) -> Expr:
        return guarded(count - index[-1], first.at(index), rest.at(index))

    return Computed(first.dtype, first.shape, define, [first, rest])


@lowers("LSTM", since=7)
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    initial_memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> list[Tensor]:
    options = activation_alpha, activation_beta, activations, clip, direction, hidden_size, layout
    usual = ["Sigmoid", "Tanh", "Tanh"]
    layer = _layer(4, usual, (x, weights, recurrence, bias, lengths), *options)
    if peepholes is not None:
        peepholes = unsqueeze(with_shape(peepholes, [layer.directions, 3 * layer.hidden], "P"), 1)

    def cell(share: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
        state, memory = states
        sums = matmul(state, layer.recurrence) + share

        gates = _first_columns(3 * layer.hidden, layer.activate(0, sums), layer.activate(1, sums))

        def gate(number: int, seen: Tensor) -> Tensor:
            if peepholes is None:
                return layer.gates(gates, number)
            peeped = layer.gates(peepholes, number) * seen
            return layer.activate(0, layer.gates(sums, number) + peeped)

        admit = gate(0, memory)
        keep = 1 - admit if input_forget else gate(2, memory)
        memory = keep * memory + admit * layer.gates(gates, 3)
        return [gate(1, memory) * layer.activations[2](memory), memory]

    return layer.run(cell, layer.biases[0] + layer.biases[1], initial, initial_memory)
