import numpy as np
import pytest

from onnxkiln.base.errors import InputError, ModelError
from tests.support.layers import agrees_at, layer
from tests.support.models import normal, ort_answer
from tests.support.native import Native

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HIDDEN, FEATURES = 18, 5
LENGTHS = ("lengths", np.int32, ["N"])


def recurrent(op, *more, shape=("T", "N", FEATURES), direction="forward", **options):
    directions, columns = 1 + (direction == "bidirectional"), GATES[op] * HIDDEN
    weights = [
        normal(directions, columns, FEATURES, seed=1) / 2,
        normal(directions, columns, HIDDEN, seed=2) / 4,
        normal(directions, 2 * columns, seed=3) / 2,
    ]
    options |= {"direction": direction, "hidden_size": HIDDEN}
    return layer(op, shape, *weights, *more, outputs=2 + (op == "LSTM"), **options)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("op", GATES)
def test_every_direction_runs_at_any_length(op, direction):
    agrees_at(recurrent(op, direction=direction), (7, 3, FEATURES), (1, 1, FEATURES))


@pytest.mark.parametrize("op", GATES)
def test_each_row_stops_at_its_own_length(op):
    model = recurrent(op, LENGTHS, normal(2, 4, HIDDEN), direction="bidirectional")
    native = agrees_at(model, (5, 4, FEATURES), lengths=np.array([5, 2, 0, 1], np.int32))
    for bad in (6, -1):
        with pytest.raises(InputError, match=f"a sequence length of {bad}"):
            native.run({"x": normal(5, 4, FEATURES), "lengths": np.array([1, bad, 1, 1], np.int32)})


@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("GRU", {"linear_before_reset": 1, "direction": "bidirectional"}),
        ("GRU", {"clip": 0.7}),
        ("LSTM", {"clip": 0.7, "input_forget": 1}),
        ("RNN", {"activations": ["Relu", "Softsign"], "direction": "bidirectional"}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "ScaledTanh"],
                "activation_alpha": [0.3, 0.1, 0.9],
                "activation_beta": [0.4, 1.2],
            },
        ),
    ],
)
def test_attributes_change_the_cell(op, options):
    agrees_at(recurrent(op, **options), (6, 2, FEATURES))


def test_peepholes_see_the_memory():
    states = normal(2, 3, HIDDEN, seed=4), normal(2, 3, HIDDEN, seed=5)
    model = recurrent("LSTM", None, *states, normal(2, 3 * HIDDEN), direction="bidirectional")
    agrees_at(model, (4, 3, FEATURES))


def test_the_batch_may_come_first():
    x, state = normal(4, 3, FEATURES), normal(2, 3, HIDDEN)
    expected = ort_answer(recurrent("GRU", None, state, direction="bidirectional"), {"x": x})
    model = recurrent("GRU", None, state.swapaxes(0, 1), direction="bidirectional", layout=1)
    output, last = Native(model).run({"x": x.swapaxes(0, 1)}).values()
    np.testing.assert_allclose(output, expected["y0"].transpose(2, 0, 1, 3), atol=1e-5)
    np.testing.assert_allclose(last, expected["y1"].swapaxes(0, 1), atol=1e-5)


def test_a_step_takes_few_kernels_and_none_on_the_host():
    native = Native(recurrent("LSTM", direction="bidirectional"))
    short, long = (native.kernels({"x": normal(steps, 2, FEATURES)}) for steps in (3, 4))
    assert len(long) - len(short) <= 4
    assert set(long) == {"matmul", "map"}


def test_a_single_step_needs_no_loop():
    native = agrees_at(recurrent("LSTM", shape=(1, "N", FEATURES)), (1, 2, FEATURES))
    assert len(native.kernels({"x": normal(1, 2, FEATURES)})) <= 6


def test_no_steps_leave_the_state_as_it_was():
    state = normal(1, 2, HIDDEN)
    output, last = Native(recurrent("GRU", None, state)).run({"x": normal(0, 2, FEATURES)}).values()
    assert output.shape == (0, 1, 2, HIDDEN)
    np.testing.assert_array_equal(last, state)


def test_weights_for_other_features_are_an_error():
    with pytest.raises(ModelError, match="an axis of W has size 5, not 6"):
        Native(recurrent("RNN", shape=("T", "N", 6)))
