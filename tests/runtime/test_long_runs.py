"""A process that serves for a long time ends up no larger than it was early on."""

import json

import pytest

import onnxkiln
from tests.support.models import build, normal, save
from tests.support.preparing import output_of, start_python

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", ["native", "ort"])]

# Products, attention, a size that depends on data, and an index that may be wrong.
MODEL = build(
    """(int64[B,T] ids) => (float[B,T,24] y, int64[3,?] found) {
        x = Gather(table, ids)
        q = MatMul(x, w)
        keys = Transpose <perm = [0, 2, 1]> (x)
        scores = MatMul(q, keys)
        weights = Softmax(scores)
        y = MatMul(weights, x)
        large = Greater(y, two)
        found = NonZero(large)
    }""",
    {"table": normal(1000, 24), "w": normal(24, 24) / 5, "two": 2.0},
)

# A fresh process runs START, then a definition of `step`, then MEASURE.
MEASURE = """
def measure():
    time.sleep(0.2)  # The system still lists a thread for a moment after it was joined.
    process = psutil.Process()
    return {
        "bytes": process.memory_info().rss,
        "threads": process.num_threads(),
        "descriptors": process.num_fds(),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
    }

for number in range(count // 10):
    step(number)
before = measure()
for number in range(count):
    step(number)
print(json.dumps({name: after - before[name] for name, after in measure().items()}))
"""

START = """
import json, sys, time
from pathlib import Path
import numpy as np, psutil, onnxkiln

path, target, count = sys.argv[1], sys.argv[2], int(sys.argv[3])
rng = np.random.default_rng(0)

def run(session, number):
    ids = rng.integers(0, 1000, (rng.integers(1, 9), rng.integers(1, 70)))
    if number % 100:
        assert session.run({"ids": ids})["y"].shape == (*ids.shape, 24)
    else:
        try:
            session.run({"ids": ids + 1000}, timeout=60)
        except onnxkiln.InputError:
            return
        sys.exit("a wrong index was accepted")
"""


def assert_flat(step, path, target, count):
    growth = json.loads(output_of(start_python(START + step + MEASURE, path, target, count)))
    assert growth["bytes"] < 4 << 20, growth
    assert growth["mappings"] <= 8, growth  # The allocator's own come and go.
    assert growth["threads"] <= 0 and growth["descriptors"] <= 0, growth


def test_a_hundred_thousand_runs_with_changing_shapes(target, tmp_path):
    step = """
session = onnxkiln.load(path, target=target, threads=2)
def step(number):
    run(session, number)
"""
    assert_flat(step, save(MODEL, tmp_path), target, 100_000)


@pytest.mark.parametrize("name", ["model.onnx", "model.kiln"])
def test_a_thousand_loads(target, name, tmp_path):
    step = """
def step(number):
    with onnxkiln.load(path, target=target, threads=2) as session:
        run(session, number)
        if number % 10 == 1:
            with onnxkiln.Batcher(session, max_wait=0) as batcher:
                batcher.submit({"ids": np.ones((1, 3), np.int64)}).result()
"""
    onnxkiln.prepare(save(MODEL, tmp_path), tmp_path / "model.kiln", target=target)
    assert_flat(step, tmp_path / name, target, 1000)
