"""State that stays inside a stream, on every target."""

import os
import signal
import threading

import numpy as np
import pytest

import onnxkiln
from onnxkiln import Cancelled, InputError, KilnError
from onnxkiln.base.specs import TensorSpec
from onnxkiln.graph.conventions import usual_pairs
from onnxkiln.runtime.stream import can_rewind, fork_prefix, state_bytes
from tests.support import decoders
from tests.support.decoders import logits_of, step_inputs
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.sessions import TARGETS

TOKENS = np.random.default_rng(0).integers(0, 256, (2, 90))
LOGITS = logits_of(TOKENS)
MIX = normal(3, 3) / 2


def recurrent():
    return build(
        """(float[?,3] x, float[2,?,3] state) => (float[?,3] y, float[2,?,3] stateN) {
            mixed = MatMul(state, mix)
            summed = Add(mixed, x)
            stateN = Tanh(summed)
            y = ReduceMax<axes = [0], keepdims = 0>(stateN)
        }""",
        {"mix": MIX},
    )


@pytest.fixture(scope="module", params=TARGETS)
def session(request):
    with onnxkiln.load(decoders.decoder(), target=request.param) as session:
        yield session


@pytest.fixture(scope="module", params=TARGETS)
def memory(request):
    with onnxkiln.load(recurrent(), target=request.param) as session:
        yield session


def advance(stream, start, stop, tolerance=1e-4):
    """Feed some of the tokens, and compare with ONNX Runtime's answer for all of them at once."""
    answer = stream.run(step_inputs(TOKENS[:, start:stop], start))
    assert_close(answer, {"logits": LOGITS[:, start:stop]}, tolerance)


def test_steps_give_what_the_whole_sequence_gives(session):
    with session.stream() as stream:
        for start, stop in zip((0, 5, 6, 7, 40, 41), (5, 6, 7, 40, 41, 90), strict=True):
            advance(stream, start, stop)
            assert stream.length == stop


def test_the_state_is_what_a_run_would_give_and_can_start_another_stream(session):
    empty = {f"past_key_values.{slot}": normal(2, 2, 0, 16) for slot in decoders.SLOTS}
    presents = ort_answer(decoders.decoder(), step_inputs(TOKENS[:, :9]) | empty)
    stream, other = session.stream(), session.stream()
    assert stream.state() == {}
    advance(stream, 0, 8)
    advance(stream, 8, 9)
    state = stream.state()
    assert_close(state, {f"past_key_values.{s}": presents[f"present.{s}"] for s in decoders.SLOTS})
    other.reset(state)
    for value in state.values():
        value.fill(np.nan)
    advance(stream, 9, 11)
    advance(other, 9, 12)


def test_rewind_fork_and_reset(session):
    stream = session.stream()
    advance(stream, 0, 10)
    twin = stream.fork()
    twin.run(step_inputs(TOKENS[:, 50:80], 10))
    advance(stream, 10, 12)
    twin.rewind(33)
    advance(twin, 7, 20)
    advance(stream, 12, 13)
    with pytest.raises(InputError, match="cannot rewind 14 positions: the stream holds 13"):
        stream.rewind(14)
    with pytest.raises(InputError, match="0 or more"):
        stream.rewind(-1)
    stream.reset()
    assert_close(stream.run(step_inputs(TOKENS[0, :4])), {"logits": LOGITS[:1, :4]})


def test_a_prefix_goes_on_by_itself_in_less_memory(session):
    stream = session.stream()
    advance(stream, 0, 80)
    prefix = fork_prefix(stream, 5, 9, spare=session.stream())
    assert can_rewind(stream) and (stream.length, prefix.length) == (80, 5)
    prefix.run(step_inputs(TOKENS[:, 40:44], 5))
    assert 0 < state_bytes(prefix) < state_bytes(stream) / 4
    prefix.rewind(4)
    advance(prefix, 5, 30)
    advance(stream, 80, 82)


def test_a_stream_may_keep_only_some_of_the_caches(session):
    stream = session.stream({"present.0.key": "past_key_values.0.key"})
    rest = {f"past_key_values.{slot}": normal(2, 2, 0, 16) for slot in decoders.SLOTS}
    del rest["past_key_values.0.key"]
    for start, stop in ((0, 3), (3, 4)):
        answer = stream.run(step_inputs(TOKENS[:, start:stop], start) | rest)
        assert_close({"logits": answer["logits"]}, {"logits": LOGITS[:, start:stop]})
        rest = {name: answer[name.replace("past_key_values", "present")] for name in rest}


def test_a_refused_or_cancelled_step_leaves_the_state(session):
    stream = session.stream()
    with pytest.raises(InputError):
        stream.run(step_inputs([[999]]))
    advance(stream, 0, 6)
    for wrong in (step_inputs([[999], [0]], 6), step_inputs([1], 6), step_inputs([[1], [2]], 3)):
        with pytest.raises(InputError):
            stream.run(wrong)

    def interrupt(share):
        raise Cancelled("stop")

    cancel = threading.Event()
    cancel.set()
    for options in ({"cancel": cancel}, {"timeout": 0}, {"progress": interrupt}):
        with pytest.raises(Cancelled):
            stream.run(step_inputs(TOKENS[:, 20:80], 6), **options)
    assert stream.length == 6
    advance(stream, 6, 9)


def test_outputs_go_into_buffers_and_the_state_is_in_neither_dict(session):
    stream, buffer = session.stream(), np.empty_like(LOGITS[:, :3])
    assert stream.run(step_inputs(TOKENS[:, :3]), out={"logits": buffer})["logits"] is buffer
    assert_close({"logits": buffer}, {"logits": LOGITS[:, :3]})
    step = step_inputs(TOKENS[:, 3:4], 3)
    with pytest.raises(InputError, match="is state"):
        stream.run(step | stream.state())
    with pytest.raises(InputError, match="no output"):
        stream.run(step, ["present.0.key"])


def test_streams_in_threads_are_independent(session):
    def follow(row):
        stream = session.stream()
        steps = [stream.run(step_inputs(TOKENS[row, n : n + 1], n))["logits"] for n in range(40)]
        found[row] = np.concatenate(steps, 1)[0]

    found = np.zeros_like(LOGITS[:, :40])
    threads = [threading.Thread(target=follow, args=[row]) for row in range(2)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert_close({"logits": found}, {"logits": LOGITS[:, :40]})


def test_recurrent_state_starts_at_zero_and_cannot_rewind(memory):
    stream, state = memory.stream(), np.zeros((2, 5, 3), np.float32)
    for seed in range(4):
        x = normal(5, 3, seed=seed)
        state = np.tanh(state @ MIX + x)
        stream = stream.fork()
        assert_close(stream.run({"x": x}), {"y": state.max(0)})
    assert_close(stream.state(), {"state": state})
    with pytest.raises(InputError, match='replaces the state "state"'):
        stream.rewind(1)


@pytest.mark.parametrize("target", TARGETS)
def test_an_emptied_state_is_empty_and_a_restored_one_does_not_half_rewind(target):
    with onnxkiln.load(decoders.framer(), target=target) as session, session.stream() as stream:
        stream.reset({"buffer": np.zeros(0, np.float32)})
        found = [stream.run({"x": x})["frames"] for x in ([1, 2, 3, 4, 5, 6], [7, 8], [9, 8, 7, 6])]
        assert [x.tolist() for x in found] == [[[1, 2, 3, 4]], [[5, 6, 7, 8]], [[9, 8, 7, 6]]]
        stream.reset(stream.state())
        with pytest.raises(InputError, match='replaces the state "buffer"'):
            stream.rewind(1)
        assert stream.length == 12


@pytest.mark.slow
def test_a_merged_decoder_keeps_the_encoders_keys_through_a_reset_and_a_rewind():
    def step(start, stop):
        branch = {"use_cache_branch": np.array([start > 0])}
        return stream.run(step_inputs(TOKENS[:, start:stop], start) | encoded | branch)

    encoded = {"encoder_hidden_states": normal(2, 7, decoders.WIDTH)}
    whole = decoders.decoder_without_past(cross=True)
    expected = ort_answer(whole, step_inputs(TOKENS[:, :6]) | encoded)["logits"]
    with onnxkiln.load(decoders.merged_decoder()) as session, session.stream() as stream:
        step(0, 5)
        stream.reset(stream.state())
        stream.rewind(1)
        for place in (4, 5):
            assert_close(step(place, place + 1), {"logits": expected[:, place : place + 1]})


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_in_a_child_that_was_forked_during_a_step_the_step_never_happened(session):
    stream, inside, go_on = session.stream(), threading.Event(), threading.Event()
    advance(stream, 0, 4)

    def pause(_share):
        inside.set()
        go_on.wait(30)

    inputs = step_inputs(TOKENS[:, 20:30], 4)
    thread = threading.Thread(target=stream.run, args=[inputs], kwargs={"progress": pause})
    thread.start()
    inside.wait()
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            advance(stream.fork(), 4, 6)
            advance(stream, 4, 7)
            status = 0
        finally:
            os._exit(status)
    go_on.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0 and stream.length == 14


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"stateM": "state"}, 'no output "stateM". Did you mean "stateN"'),
        ({"stateN": "memory"}, 'no input "memory"'),
        ({"y": "state"}, '"y" has shape'),
        (["stateN"], "must be a dict"),
    ],
)
def test_wrong_pairs_are_named(memory, state, message):
    with pytest.raises(InputError, match=message):
        memory.stream(state)


def test_a_closed_stream_or_session_refuses():
    with onnxkiln.load(recurrent(), target="ort") as session:
        with session.stream({"stateN": "state"}) as closed:
            orphan = session.stream()
        with pytest.raises(KilnError, match="the stream is closed"):
            closed.run({"x": normal(1, 3)})
    with pytest.raises(KilnError, match="the session is closed"):
        orphan.run({"x": normal(1, 3)})


@pytest.mark.parametrize(
    ("output", "input", "paired"),
    [
        ("present.3.key", "past_key_values.3.key", True),
        ("present_key_values.3.key", "past_key_values.3.key", True),
        ("present_3", "past_3", True),
        ("present", "past", True),
        ("stateN", "state", True),
        ("hn", "h", True),
        ("c_n", "c_0", True),
        ("h_out", "h_in", True),
        ("new_cache", "cache", True),
        ("next_state", "prev_state", True),
        ("present.3.key", "past_key_values.3.value", False),
        ("output", "input", False),
        ("output_0", "input_0", False),
        ("output_ids", "input_ids", False),
        ("y", "x", False),
    ],
)
def test_usual_names_are_paired(output, input, paired):
    inputs, outputs = ([TensorSpec(name, np.dtype("f4"), (1,))] for name in (input, output))
    assert usual_pairs(inputs, outputs) == ({output: input} if paired else {})
