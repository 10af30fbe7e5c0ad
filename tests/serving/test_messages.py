"""Responses are made in small pieces, and counted at their size, whatever they hold."""

import json

import numpy as np
import pytest

from onnxkiln import InputError
from onnxkiln.serving.http import tensors
from onnxkiln.serving.http.messages import Inference, response_bytes, write_inference

MIB = 1 << 20


def parts_of(inference, y):
    return list(write_inference(inference, "model", "1", {"y": y}, {}))


@pytest.mark.parametrize("is_binary", [False, True])
@pytest.mark.parametrize(("count", "length"), [(80, 100_000), (40_000, 200)])
def test_long_strings(is_binary, count, length):
    y = np.array(["", "a" * length] * (count // 2), object)
    inference = Inference(None, {}, {"y": is_binary}, None)
    parts = parts_of(inference, y)
    sizes = [len(part) for part, _ in parts]
    assert max(sizes) < 2 * MIB and sum(sizes) < response_bytes(inference, {"y": y})
    data = b"".join(part for part, kind in parts if kind == is_binary)
    if is_binary:
        assert tensors.from_binary(memoryview(data), [count], y.dtype).tolist() == y.tolist()
    else:
        assert json.loads(data)["outputs"][0]["data"] == y.tolist()


@pytest.mark.parametrize("text", ["", '"\0é', "a" * 3 * MIB + "\U0001f600"], ids=len)
def test_an_id_comes_back_as_it_was(text):
    parts = [part for part, _ in parts_of(Inference(text, {}, {"y": False}, None), np.zeros(1))]
    assert max(map(len, parts)) < 2 * MIB
    assert json.loads(b"".join(parts))["id"] == text


def test_null_is_a_missing_float_and_no_other_value():
    for dtype in (np.float16, np.float32, np.float64):
        found = tensors.from_json([[1, None]], [1, 2], np.dtype(dtype))
        assert np.array_equal(found, [[1, np.nan]], equal_nan=True)
    for dtype in (np.int64, bool, object):
        with pytest.raises(InputError, match="cannot hold null"):
            tensors.from_json([None], [1], np.dtype(dtype))
