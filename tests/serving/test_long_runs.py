"""In the server's Batcher, long runs hold up no other request, and their memory is bounded."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

import onnxkiln
from onnxkiln.serving.http.served import ServerBatcher
from tests.support.models import build

ENDLESS = 10**15
SETTINGS = SimpleNamespace(
    max_batch=32, max_wait=0.05, max_queue=64, independent_rows=None, max_memory=1 << 30
)
COUNT = build(
    """(int64 turns, int64[1] length) => (float total, float[N] zeros) {
        total = Loop(turns, , start) <body = step (int64 i, bool go, float sum)
            => (bool on, float next) { on = Identity(go) next = Add(sum, one) }>
        zeros = ConstantOfShape(length)
    }""",
    {"start": 0.0, "one": 1.0},
)


def test_beside_endless_runs_a_small_request_is_answered_and_a_large_one_waits_for_room():
    async def main(batcher):
        def ask(turns, length=1):
            inputs = {"turns": np.array(turns), "length": np.array([length])}
            return asyncio.create_task(batcher.infer(inputs, 120))

        endless, mate = [ask(ENDLESS) for _ in range(4)], ask(3)
        assert (await mate)["total"] == 3
        large = ask(5, length=40 << 20)
        assert (await ask(7))["total"] == 7
        assert not (await asyncio.wait([large, *endless], timeout=0.5))[0]
        for task in endless:
            task.cancel()
        assert (await large)["zeros"].shape == (40 << 20,)
        with pytest.raises(onnxkiln.InputError, match="limit is 1,073,741,824"):
            await ask(1, length=1 << 29)

    with (
        onnxkiln.load(COUNT, target="native", threads=1) as session,
        ServerBatcher(session, SETTINGS) as batcher,
    ):
        asyncio.run(main(batcher))
