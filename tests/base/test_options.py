import json

import ml_dtypes
import numpy as np
import pytest

from onnxkiln import InputError
from onnxkiln.base.options import checked_options, decode_options, encode_options, parse_size


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "cuda"}, "target must be one of"),
        ({"precision": "fp8"}, "precision must be one of"),
        ({"shapes": [(1, 2)]}, "shapes must map"),
        ({"shapes": {"x": 3}}, 'shape of "x"'),
        ({"shapes": {"x": (1, -1)}}, 'shape of "x"'),
        ({"shapes": {"x": (1.5,)}}, 'shape of "x"'),
        ({"shapes": {"x": (2**40,)}}, 'shape of "x"'),
        ({"providers": [3]}, "a provider is"),
        ({"providers": ["CUDAExecutionProvider"], "target": "native"}, "providers belong"),
        ({"samples": [np.zeros(3)]}, "samples must be"),
        ({"samples": [{"x": [[1], [1, 2]]}]}, 'sample of "x"'),
        ({"samples": [{"x": None}]}, 'sample of "x"'),
        ({"tolerance": -1}, "tolerance"),
        ({"tolerance": float("nan")}, "tolerance"),
        ({"skip": [1]}, "skip"),
        ({"cpu": 3}, "cpu"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(InputError, match=words):
        checked_options(**options)


def test_spellings_of_one_choice_are_equal():
    one = checked_options(
        shapes={"b": [np.int64(2), None], "a": (1,)}, providers=["CPUExecutionProvider"], skip="x"
    )
    other = checked_options(shapes={"a": (1,), "b": (2, None)}, skip=["x"])
    assert json.dumps(encode_options(one)[0]) == json.dumps(encode_options(other)[0])


def test_options_survive_being_stored():
    sample = {
        "strided": np.arange(12.0).reshape(3, 4).T,
        "odd": np.array([True, False, True]),
        "scalar": np.int64(7),
        "empty": np.zeros((0, 2), np.float32),
        "brain": np.ones(3, ml_dtypes.bfloat16),
        "text": np.array([["é", "b"]]),
    }
    options = checked_options(samples=sample, providers=[("P", {"device_id": 1})], tolerance=1)
    fields, values = encode_options(options)
    restored = decode_options(json.loads(json.dumps(fields)), values)
    assert restored.providers == (("P", {"device_id": "1"}),)
    for name, array in sample.items():
        expected = array.astype(object) if name == "text" else array
        np.testing.assert_array_equal(restored.samples[0][name], expected, strict=True)


def test_sizes_take_units():
    sizes = [parse_size(text, "it") for text in ("0", "1000", "2k", "500MB", "1.5GiB")]
    assert sizes == [0, 1000, 2048, 500 * 2**20, 3 * 2**29]
    for text in ("", "lots", "-1", "inf", "G"):
        with pytest.raises(InputError, match="it must be a size"):
            parse_size(text, "it")
