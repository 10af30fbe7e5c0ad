import numpy as np
import pytest

from onnxkiln import InputError
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import TensorSpec

INT64, FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


@pytest.fixture
def signature():
    return Signature(
        [
            TensorSpec("input_ids", INT64, ("batch", "length")),
            TensorSpec("features", FLOAT32, ("batch", None, 3)),
            TensorSpec("rate", INT64, (), optional=True),
        ],
        [TensorSpec("y", FLOAT32, ("batch",)), TensorSpec("z", FLOAT32, ("batch",))],
    )


def valid():
    return {"input_ids": np.zeros((2, 7), INT64), "features": np.ones((2, 5, 3), FLOAT32)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": ...}, 'input "features" is missing'),
        ({"features": ..., "input_ids": ...}, 'inputs "input_ids", "features" are missing'),
        ({"input_ids": ..., "Input_id": [[1]]}, 'no input "Input_id". Did you mean "input_ids"'),
        ({"labels": [1]}, 'no input "labels". It has "input_ids", "features", "rate"'),
        ({"features": np.ones((2, 5, 3))}, '"features" is float64, but the model takes float32'),
        ({"input_ids": np.zeros((2, 7), np.int32)}, '"input_ids" is int32, but .* int64'),
        ({"input_ids": [[0.5], [1.0]]}, '"input_ids" is a list of float64'),
        ({"input_ids": [[2**63], [1]]}, '"input_ids" is a list of'),
        ({"input_ids": [[1, 2], [3]]}, '"input_ids" is not an array'),
        ({"input_ids": None}, '"input_ids" is None'),
        ({"input_ids": "text"}, "\"input_ids\" is 'text'"),
        ({"input_ids": np.zeros(7, INT64)}, r'"input_ids" has shape \(7,\), of rank 1, .* rank 2'),
        ({"features": np.ones((2, 5, 4), FLOAT32)}, r"takes \('batch', None, 3\)"),
        ({"features": np.ones((3, 5, 3), FLOAT32)}, '"features" .* "input_ids" makes batch 2'),
        ({"features": np.ones((1, 5, 3), FLOAT32)}, "makes batch 2"),
        ({"input_ids": np.broadcast_to(0, (2, 2**40))}, "no axis may be longer"),
    ],
)
def test_a_bad_input_is_named_with_its_cause_even_after_a_valid_call(signature, change, message):
    signature.check_inputs(valid())
    inputs = {name: value for name, value in (valid() | change).items() if value is not ...}
    with pytest.raises(InputError, match=message):
        signature.check_inputs(inputs)


def test_inputs_must_come_by_name(signature):
    with pytest.raises(InputError, match=r'a dict of name to array, not list.*"input_ids"'):
        signature.check_inputs(list(valid().values()))


def test_arrays_that_kernels_can_read_are_not_copied(signature):
    inputs = valid()
    inputs["features"].flags.writeable = False
    for _ in range(2):
        checked = signature.check_inputs(inputs)
        assert checked is not inputs
        assert all(checked[name] is inputs[name] for name in inputs)


def test_other_layouts_are_copied_although_an_array_of_that_shape_passed_before(signature):
    values = np.arange(30, dtype=FLOAT32).reshape(2, 5, 3)
    unaligned = np.frombuffer(b"\0" + values.tobytes(), FLOAT32, offset=1).reshape(2, 5, 3)
    signature.check_inputs(valid())
    for array in 2 * [np.asfortranarray(values), values[::-1], unaligned, values.astype(">f4")]:
        checked = signature.check_inputs(valid() | {"features": array})["features"]
        assert checked.flags.c_contiguous and checked.flags.aligned and checked.dtype == FLOAT32
        np.testing.assert_array_equal(checked, array)


@pytest.mark.parametrize("rate", [16000, np.int64(16000), np.array(16000)])
def test_python_values_take_the_dtype_of_their_input(signature, rate):
    checked = signature.check_inputs(
        {"input_ids": [[1]], "features": [[[1, 2.5, 3]]], "rate": rate}
    )
    assert [array.dtype for array in checked.values()] == [INT64, FLOAT32, INT64]
    assert type(checked["rate"]) is np.ndarray and checked["rate"].shape == ()


def test_a_reshape_in_place_is_noticed(signature):
    inputs = valid()
    signature.check_inputs(inputs)
    inputs["input_ids"].resize(7, 2)
    with pytest.raises(InputError, match="makes batch 7"):
        signature.check_inputs(inputs)


def test_outputs_are_checked_and_named_once(signature):
    assert signature.check_outputs(["z", "y", "z"]) == ("z", "y")
    assert signature.check_outputs("y") == ("y",)
    for names, message in [(["Y"], 'Did you mean "y"'), ([], "empty"), (3, "list of names")]:
        with pytest.raises(InputError, match=message):
            signature.check_outputs(names)


def test_a_buffer_that_cannot_be_written_straight_into_is_refused(signature):
    inputs, buffer = valid(), np.empty(4, FLOAT32)
    for out, message in [
        ({"y": [0.0, 0.0]}, "must be a NumPy array"),
        ({"y": np.empty(2)}, "is float64, but the model gives float32"),
        ({"y": np.frombuffer(bytes(8), FLOAT32)}, "read-only"),
        ({"y": buffer[::2]}, "C-contiguous"),
        ({"y": inputs["features"].ravel()[:2]}, 'overlaps input "features"'),
        ({"y": buffer[:2], "z": buffer[1:3]}, 'overlaps the buffer for output "y"'),
        ({"w": buffer}, 'no output "w"'),
    ]:
        with pytest.raises(InputError, match=message):
            signature.check_buffers(out, inputs, None)
    with pytest.raises(InputError, match="not asked for"):
        signature.check_buffers({"y": buffer}, inputs, ["z"])
    assert signature.check_buffers({"y": buffer[:2], "z": buffer[2:]}, inputs, None)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (np.array(["fine", "nice \ud83d"]), "U\\+D83D"),
        (np.array(["\ud83d", "\ude00"], object), "U\\+D83D"),
        (np.array([1.5, b"caf\xe9"], object), "not UTF-8"),
        ([np.array(["caf\udce9"], object)], "U\\+DCE9"),
        ({"\ud83d": 1.0}, "U\\+D83D"),
    ],
)
def test_text_that_is_not_unicode_is_refused(value, words):
    signature = Signature([TensorSpec("x", np.dtype(object), None)], [])
    signature.check_inputs({"x": np.array(["é", "\U0001f600"], object)})
    with pytest.raises(InputError, match=f'input "x" holds .*{words}'):
        signature.check_inputs({"x": value})
