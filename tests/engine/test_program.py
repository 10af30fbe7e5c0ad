import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxkiln import Cancelled, InputError, ModelError
from onnxkiln.base.cpu import host_cpu
from onnxkiln.compiler.build import compile_model
from onnxkiln.engine.program import Program
from onnxkiln.graph.io.read import read_model
from tests.support.models import build, normal
from tests.support.native import Native, request

TABLE, WEIGHTS = normal(50, 96), normal(96, 200, seed=1)
LOOKUP = build(
    """(int64[N] ids) => (float[N,200] y) {
        rows = Gather(table, ids)
        product = MatMul(rows, w)
        y = Relu(product)
    }""",
    {"table": TABLE, "w": WEIGHTS},
)


@pytest.fixture(scope="module")
def lookup():
    return Native(LOOKUP)


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(-50, 50, count)


def assert_right(answer, given):
    np.testing.assert_allclose(answer["y"], np.maximum(TABLE[given] @ WEIGHTS, 0), atol=1e-4)


def test_an_index_outside_the_table_names_its_input_and_spoils_nothing(lookup):
    with pytest.raises(InputError, match=r'input "ids" is 50, outside .* size 50.*\(Gather\)'):
        lookup.run({"ids": np.array([1, 50, 2])})
    assert_right(lookup.run({"ids": ids(5)}), ids(5))


def test_lockstep_answers_equal_lone_ones_and_a_bad_request_fails_alone(lookup):
    batch = [ids(count, count) for count in (1, 300, 0, 7, 64)]
    requests = [request({"ids": given}) for given in [*batch, np.array([99])]]
    for threads in (1, 2, 5):
        *answers, failure = lookup.program.run_many(requests, threads)
        assert isinstance(failure, InputError)
        for answer, given in zip(answers, batch, strict=True):
            np.testing.assert_array_equal(answer["y"], lookup.run({"ids": given}, 1)["y"])


def test_requests_in_lockstep_may_take_different_branches():
    model = build(
        """(float[N] x, bool flag) => (float[?] y) {
            picked = If(flag) <
                then_branch = a () => (float[?] twice) { twice = Concat <axis = 0> (x, x) },
                else_branch = b () => (float[?] square) { square = Mul(x, x) }>
            y = Add(picked, picked)
        }"""
    )
    x = normal(5)
    requests = [request({"x": x, "flag": np.array(flag)}) for flag in (True, False, True)]
    answers = Native(model).program.run_many(requests, 2)
    for answer, expected in zip(answers, (np.tile(x, 2), x * x, np.tile(x, 2)), strict=True):
        np.testing.assert_array_equal(answer["y"], 2 * expected)


def test_many_threads_share_one_program_and_one_pool(lookup):
    def check(seed):
        given = ids(1 + seed * 7 % 400, seed)
        assert_right(lookup.run({"ids": given}, threads=1 + seed % 4), given)

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(check, range(300)))


def test_a_forked_child_starts_workers_of_its_own(lookup):
    given = ids(500)
    expected = lookup.run({"ids": given})["y"]
    if (child := os.fork()) == 0:
        same = np.array_equal(lookup.run({"ids": given})["y"], expected)
        os._exit(0 if same and len(os.listdir("/proc/self/task")) >= 2 else 1)  # noqa: PTH208
    assert os.waitpid(child, 0)[1] == 0


def test_an_endless_loop_can_be_cancelled():
    model = build(
        """(float[1] x, int64 turns) => (float[1] y) {
            y = Loop(turns, , x) <body = f (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
                on = Identity(go)
                b = Add(a, x)
            }>
        }"""
    )
    native, looks = Native(model), []

    def watch(share):
        looks.append(share)
        if len(looks) == 20:
            raise Cancelled("stop")

    x = np.ones(1, np.float32)
    with pytest.raises(Cancelled):
        native.program.run(request({"x": x, "turns": np.array(2**62)}, watch=watch), 2)
    assert looks == sorted(looks)
    assert native.run({"x": x, "turns": np.array(3)})["y"] == [4]


def test_a_memory_limit_holds_even_after_a_larger_run(lookup):
    lookup.run({"ids": ids(5000)})
    with pytest.raises(InputError, match="the limit is 100,000"):
        lookup.program.run(request({"ids": ids(1000)}, memory_limit=100_000), 1)
    assert_right(lookup.program.run(request({"ids": ids(9)}, memory_limit=100_000), 1), ids(9))


def test_the_arena_holds_only_what_is_alive_at_once():
    layers = " ".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(12))
    model = build(f"(float[N,64] x0) => (float[N,64] x12) {{ {layers} }}", {"w": normal(64, 64)})
    x = normal(100, 64)
    assert Native(model).program.arena_bytes({"x0": x}) == 2 * x.nbytes


def test_sizes_beyond_memory_or_64_bits_are_errors():
    model = build(
        """(float[1] x, int64[3] shape) => (float[?,?,?] y) { y = Expand(x, shape) }""",
    )
    native, x = Native(model), normal(1)
    for size in (2**16, 2**30):
        with pytest.raises(InputError, match=r"memory|overflow"):
            native.run({"x": x, "shape": np.full(3, size)})
    assert native.run({"x": x, "shape": np.full(3, 2)})["y"].shape == (2, 2, 2)


def test_damaged_code_is_never_run():
    file = io.BytesIO()
    compile_model(read_model(LOOKUP), file, cpu=host_cpu())
    image = bytearray(file.getvalue())
    image[-3000] ^= 1
    for damaged in (image, image[:-1], b""):
        with pytest.raises(ModelError, match="damaged"):
            Program(memoryview(damaged))
