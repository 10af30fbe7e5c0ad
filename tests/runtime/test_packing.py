"""Checking and packing the members of merged inputs on the host."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxkiln import InputError, ModelError
from onnxkiln.base.merged import METADATA_KEY, encode_mapping
from onnxkiln.base.runner import Request
from onnxkiln.base.specs import TensorSpec
from onnxkiln.runtime.packing import MergedSignature, PackingRunner
from tests.support.models import normal

GROUPS = {"stack": ["c", "a"]}
METADATA = {METADATA_KEY: encode_mapping(GROUPS, ["a", "b", "c"])}
FLOAT = np.dtype(np.float32)
SPECS = [TensorSpec("stack", FLOAT, (2, None, 3)), TensorSpec("b", FLOAT, (1,))]


def members(rows=2, seed=0):
    return {"a": normal(rows, 3, seed=seed), "b": normal(1), "c": normal(rows, 3, seed=seed + 99)}


def stacked(inputs):
    return np.stack([inputs["c"], inputs["a"]])


class Echo:
    """Answers with a copy of its inputs, made once all runs have reached the barrier."""

    def __init__(self, parties=1):
        self.barrier, self.seen = threading.Barrier(parties), []

    def run(self, request, threads):
        self.barrier.wait(30)
        self.seen.append(request.inputs["stack"])
        return {name: array.copy() for name, array in request.inputs.items()}

    def run_many(self, requests, threads):
        return [self.run(request, threads) for request in requests]


def test_the_signature_lists_the_original_inputs_and_takes_either_form():
    signature, inputs = MergedSignature(METADATA, SPECS, ()), members()
    assert list(signature.inputs) == ["a", "b", "c"]
    assert signature.check_inputs(inputs).keys() == inputs.keys()
    assert len(signature.check_inputs({"stack": stacked(inputs), "b": inputs["b"]})) == 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"c": None}, '"c" is missing'),
        ({"c": normal(5, 3)}, '"c" has shape'),
        ({"a": np.zeros((2, 3))}, '"a" is float64'),
        ({"stack": normal(2, 2, 3)}, "given twice"),
        ({"stack": normal(3, 2, 3), "a": None, "c": None}, '"stack" has shape'),
    ],
)
def test_a_bad_member_is_named(changes, cause):
    inputs = {name: value for name, value in (members() | changes).items() if value is not None}
    with pytest.raises(InputError, match=cause):
        MergedSignature(METADATA, SPECS, ()).check_inputs(inputs)


@pytest.mark.parametrize("text", ["{", "[]", '{"groups":{"stack":["a"]},"order":["a"]}'])
def test_a_damaged_mapping_is_refused(text):
    with pytest.raises(ModelError, match="Merge the inputs again"):
        MergedSignature({METADATA_KEY: text}, SPECS, ())


def test_one_buffer_serves_requests_that_follow_each_other():
    echo = Echo()
    runner = PackingRunner(echo, GROUPS)
    for rows in (4, 0, 2):
        answer = runner.run(Request(members(rows, seed=rows)), 1)
        assert answer.keys() == {"stack", "b"}
        np.testing.assert_array_equal(answer["stack"], stacked(members(rows, seed=rows)))
    assert np.shares_memory(echo.seen[0], echo.seen[2])


def test_requests_in_one_batch_or_in_many_threads_never_share_a_buffer():
    requests = [Request(members(seed=seed)) for seed in range(12)]
    together, threaded = PackingRunner(Echo(), GROUPS), PackingRunner(Echo(parties=4), GROUPS)
    with ThreadPoolExecutor(4) as pool:
        answers = [*pool.map(threaded.run, requests, [1] * 12)]
    answers += together.run_many(requests, 1) + together.run_many(requests, 1)
    for answer, request in zip(answers, requests * 3, strict=True):
        np.testing.assert_array_equal(answer["stack"], stacked(request.inputs))
