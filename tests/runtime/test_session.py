import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxkiln
from onnxkiln import Cancelled, InputError, KilnError
from onnxkiln.runtime.session import executor_of
from tests.support.models import MINILM, assert_close, minilm_inputs
from tests.support.sessions import (
    TARGETS,
    WEIGHT,
    lookup_answer,
    lookup_inputs,
    lookup_model,
)


@pytest.fixture(scope="module", params=TARGETS)
def session(request):
    with onnxkiln.load(lookup_model(), target=request.param) as session:
        assert session.target == request.param
        yield session


def assert_right(session, inputs):
    assert_close(session.run(inputs), lookup_answer(inputs))


def test_it_describes_the_model(session):
    assert [(spec.name, spec.dtype, spec.shape) for spec in session.inputs] == [
        ("ids", np.int64, ("batch", "length")),
        ("mask", np.float32, ("batch", "length")),
    ]
    assert [spec.name for spec in session.outputs] == ["tokens", "pooled", "echo"]
    assert session.outputs[1].shape == ("batch", 35)
    assert session.metadata == {"labels": "cat\ndog"}
    assert session.report.check.status == "passed"
    with pytest.raises(dataclasses.FrozenInstanceError):
        session.report.target = "other"


@pytest.mark.parametrize("shape", [(1, 1), (3, 17), (0, 5), (2, 0)])
def test_any_batch_gives_right_answers_in_the_models_order(session, shape):
    assert_right(session, lookup_inputs(*shape))


def test_strided_read_only_and_unaligned_inputs_are_read_and_left_alone(session):
    ids, mask = lookup_inputs(4, 6).values()
    unaligned = np.frombuffer(b"\0" + mask.tobytes(), np.float32, offset=1).reshape(mask.shape)
    for inputs in (
        {"ids": ids.T, "mask": mask.T},
        {"ids": ids[::-2], "mask": np.broadcast_to(mask[0], (2, 6))},
        {"mask": unaligned, "ids": ids},
    ):
        before = {name: array.copy() for name, array in inputs.items()}
        assert_right(session, inputs)
        assert_close(inputs, before, 0)


def test_outputs_belong_to_the_caller(session):
    inputs = lookup_inputs()
    first = session.run(inputs)
    for array in session.run(lookup_inputs(seed=1)).values():
        array[...] = np.nan
    assert not np.shares_memory(first["echo"], inputs["mask"])
    assert_close(first, lookup_answer(inputs))


@pytest.mark.parametrize("token", [51, -52, 2**40])
def test_a_token_outside_the_table_names_its_input_and_node(session, token):
    inputs = lookup_inputs()
    inputs["ids"][1, 3] = token
    with pytest.raises(InputError) as caught:
        session.run(inputs)
    for part in ('"ids"', str(token), "lookup", "Gather", "(51, 33)", "(2, 7)"):
        assert part in str(caught.value)
    assert_right(session, lookup_inputs())


def test_sizes_that_disagree_leave_the_session_usable(session):
    with pytest.raises(InputError, match=r'"mask" has shape \(2, 9\), but "ids" makes length 7'):
        session.run(lookup_inputs() | {"mask": np.ones((2, 9), np.float32)})
    assert_right(session, lookup_inputs())


def test_outputs_come_in_the_order_asked_for(session):
    inputs = lookup_inputs()
    expected = lookup_answer(inputs)
    names = ["echo", "pooled"]
    assert_close(session.run(inputs, outputs=names), {name: expected[name] for name in names})


def test_outputs_are_written_into_the_callers_buffers(session):
    inputs = lookup_inputs()
    out = {"echo": np.empty((2, 7), np.float32), "pooled": np.empty((2, 35), np.float32)}
    answer = session.run(inputs, out=out)
    assert all(answer[name] is out[name] for name in out)
    assert_close(answer, lookup_answer(inputs))


def test_a_buffer_of_the_wrong_shape_is_refused_untouched(session):
    buffer = np.zeros((1, 2, 35), np.float32)
    with pytest.raises(InputError, match=r'"pooled".*\(1, 2, 35\).*\(2, 35\)'):
        session.run(lookup_inputs(), out={"pooled": buffer})
    assert not buffer.any()


def test_progress_rises_to_one(session):
    shares = []
    session.run(lookup_inputs(), progress=shares.append, timeout=500, cancel=threading.Event())
    assert shares == sorted(set(shares)) and shares[0] >= 0 and shares[-1] == 1.0


def test_a_run_that_is_already_over_does_not_start(session):
    cancel = threading.Event()
    cancel.set()
    for limit in ({"cancel": cancel}, {"timeout": 0}):
        with pytest.raises(Cancelled):
            session.run(lookup_inputs(), **limit)


@pytest.mark.parametrize("option", [{"timeout": -1}, {"cancel": True}, {"progress": 1}])
def test_a_bad_option_is_named(session, option):
    with pytest.raises(InputError, match=next(iter(option))):
        session.run(lookup_inputs(), **option)


def test_many_threads_each_get_their_own_answer(session):
    requests = [lookup_inputs(1 + seed % 3, 1 + seed % 11, seed) for seed in range(200)]
    with ThreadPoolExecutor(8) as pool:
        for inputs, answer in zip(requests, pool.map(session.run, requests), strict=True):
            assert_close(answer, lookup_answer(inputs))


def test_threads_can_be_changed_for_one_handle(session):
    with onnxkiln.load(lookup_model(), target=session.target) as other:
        before, other.threads = session.threads, 3
        assert_right(other, lookup_inputs(8, 100))
        assert (session.threads, other.threads) == (before, 3)
        with pytest.raises(InputError, match="threads"):
            other.threads = 0


def test_a_closed_session_still_describes_itself_but_does_not_run(session):
    other = onnxkiln.load(lookup_model(), target=session.target)
    other.close()
    other.close()
    assert other.inputs == session.inputs and "closed" in repr(other)
    for method in (other.run, other.profile, other.trace):
        with pytest.raises(KilnError, match="closed"):
            method(lookup_inputs())
    assert_right(session, lookup_inputs())


def test_of_many_requests_a_bad_or_oversized_one_fails_alone(session):
    bad = lookup_inputs() | {"ids": np.full((2, 7), 99)}
    inputs = [lookup_inputs(1, 3), bad, lookup_inputs(100, 100), lookup_inputs(3, 4)]
    answers = executor_of(session).run_many(
        [executor_of(session).request(it, memory_limit=2**20) for it in inputs]
    )
    assert_close(answers[0], lookup_answer(inputs[0]))
    assert_close(answers[3], lookup_answer(inputs[3]))
    assert isinstance(answers[1], InputError)
    assert isinstance(answers[2], InputError) and "memory" in str(answers[2])


def test_a_profile_names_source_nodes_and_counts_operations(session, tmp_path):
    profile = session.profile(lookup_inputs(8, 100), runs=3)
    [product] = [kernel for kernel in profile.kernels if "product" in kernel.nodes]
    assert product.gflops * product.seconds == pytest.approx(2 * 800 * 33 * 35 / 1e9)
    assert {"lookup", "rectify", "pool"} <= {n for each in profile.kernels for n in each.nodes}
    for timings in (profile.kernels, profile.operators):
        assert sum(each.seconds for each in timings) == pytest.approx(profile.seconds)
        assert [each.share for each in timings] == sorted((t.share for t in timings), reverse=True)

    profile.write_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum("product" in event.get("args", {}).get("nodes", ()) for event in events) == 3
    assert all(event["ph"] == "X" and event["dur"] >= 0 and event["ts"] >= 0 for event in events)


@pytest.mark.filterwarnings("error")
def test_a_trace_shows_every_node_even_inside_fusions(session):
    inputs = lookup_inputs()
    nodes = {node.name: node for node in session.trace(inputs)}
    assert list(nodes) == [node.name for node in lookup_model().graph.node]
    product = nodes["product"]
    assert product.op_type == "MatMul" and list(product.inputs) == ["vectors", "weight"]
    assert_close(product.outputs, {"projected": product.inputs["vectors"] @ WEIGHT})
    assert nodes["shift"].outputs["shifted"].min() < 0
    assert nodes["widen"].inputs["last"].tolist() == [2]
    assert_close(nodes["pool"].outputs, {"pooled": lookup_answer(inputs)["pooled"]})


def test_a_trace_stores_the_weights_only_in_the_sessions_own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXKILN_CACHE", str(tmp_path / "default"))
    with onnxkiln.load(lookup_model(), target="ort", cache_dir=tmp_path / "own") as session:
        assert list(session.trace(lookup_inputs()))
    assert [path.name for path in tmp_path.iterdir()] == ["own"]


def test_a_constant_is_a_copy_of_the_weight_as_the_source_has_it(session):
    session.constant("weight")[...] = 0
    np.testing.assert_array_equal(session.constant("weight"), WEIGHT)
    assert session.constant("last").tolist() == [2]
    with pytest.raises(InputError, match=r'no constant "weights"\. Did you mean "weight"'):
        session.constant("weights")


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_real_transformer_names_bad_inputs_and_takes_an_empty_batch(target):
    with onnxkiln.load(MINILM, target=target) as session:
        for name, value in (("input_ids", 30522), ("token_type_ids", 2)):
            with pytest.raises(InputError, match=f'"{name}"'):
                session.run(minilm_inputs(1, 4) | {name: np.full((1, 4), value)})
        with pytest.raises(InputError, match="600"):
            session.run(minilm_inputs(1, 600))
        assert session.run(minilm_inputs(0, 9))["last_hidden_state"].shape == (0, 9, 384)
