import json
import sys
import threading

import numpy as np
import onnxruntime
import pytest

import onnxkiln
from onnxkiln import Cancelled, InputError
from onnxkiln.base.options import Options
from onnxkiln.cli.app import status_of
from onnxkiln.engine.program import Program
from onnxkiln.preparation.padding import check_padded
from onnxkiln.runtime.session import executor_of
from onnxkiln.targets.job import Built, Job
from tests.support.models import (
    MINILM,
    assert_close,
    minilm_inputs,
    minilm_path,
    normal,
    ort_answer,
    save,
)
from tests.support.padded import EVERY_TOKEN, MEAN, batch, encoder, on_features
from tests.support.servers import serving

MODEL = encoder(head=f"{MEAN} tokens = Identity(states)", outputs="float[] y, float[] tokens")
MIXED = batch("1110000", "1111111", "0001111", "1011000", "1000000")


@pytest.fixture(scope="module")
def keeping():
    with onnxkiln.load(MODEL, target="native") as session:
        yield session


@pytest.fixture(scope="module", params=["native", "ort"])
def skipping(request):
    with onnxkiln.load(MODEL, target=request.param, padding="skip") as session:
        yield session


@pytest.fixture
def lengths(monkeypatch):
    """The shapes that reach the engine in lockstep."""
    seen, run_many = [], Program.run_many

    def spy(program, requests, threads):
        seen.extend(request.inputs["ids"].shape for request in requests)
        return run_many(program, requests, threads)

    monkeypatch.setattr(Program, "run_many", spy)
    return seen


def zeroed(inputs):
    expected = ort_answer(MODEL, inputs)
    expected["tokens"][inputs["attention_mask"] == 0] = 0
    return expected


def test_by_default_only_outputs_that_cannot_tell_skip_it(keeping, lengths):
    expected = ort_answer(MODEL, MIXED)
    assert_close(keeping.run(MIXED), expected)
    assert lengths == []
    assert_close(keeping.run(MIXED, ["y"]), {"y": expected["y"]})
    assert lengths == [(1, 3), (1, 7), (1, 7), (1, 7), (1, 1)]
    assert "skip_padding" in [rewrite.name for rewrite in keeping.report.rewrites]


@pytest.mark.parametrize(
    "inputs",
    [
        MIXED,
        batch("0011", "0111"),
        batch("1111"),
        batch("1200", "1100"),
        batch(*["110", "100"] * 40),
    ],
    ids=["mixed", "left", "none", "weighted", "many"],
)
def test_hidden_positions_are_zero_and_the_others_right(skipping, inputs):
    assert_close(skipping.run(inputs), zeroed(inputs))


def test_an_index_out_of_range_in_the_padding_fails_as_it_does_in_the_source(keeping):
    inputs = batch("1100")
    inputs["ids"][0, 3] = 40
    with pytest.raises(InputError):
        keeping.run(inputs, ["y"])


def test_a_batch_runs_whole_if_its_padding_holds_huge_values_or_nan():
    model, mask = on_features(), np.int64([[1, 1, 0, 0]])
    with onnxkiln.load(model, target="native") as session:
        assert "skip_padding" in [rewrite.name for rewrite in session.report.rewrites]
        for filler in (0, 1e6, -1e6, np.inf, np.nan):
            features = normal(1, 4, 8)
            features[0, 2:] = filler
            inputs = {"features": features, "attention_mask": mask}
            assert_close(session.run(inputs), ort_answer(model, inputs))


def test_an_empty_row_keeps_the_answer_of_the_source(skipping):
    inputs = batch("0000", "1100")
    actual, expected = skipping.run(inputs), zeroed(inputs)
    assert np.isnan(expected["y"][0]).all()
    assert_close(actual, expected)


def test_a_row_gets_the_same_bits_whatever_its_padding_and_batch_mates(skipping):
    alone = skipping.run({name: array[:1, :3] for name, array in MIXED.items()})
    np.testing.assert_array_equal(skipping.run(MIXED)["y"][:1], alone["y"])


def test_buffers_progress_and_cancelling_work(skipping):
    out, shares = {"tokens": np.ones((5, 7, 8), np.float32)}, []
    answer = skipping.run(MIXED, out=out, progress=shares.append)
    assert answer["tokens"] is out["tokens"] and shares == sorted(shares)
    assert_close(answer, zeroed(MIXED))
    with pytest.raises(InputError, match="buffer"):
        skipping.run(MIXED, out={"tokens": np.ones((5, 6, 8), np.float32)})
    stop = threading.Event()
    stop.set()
    with pytest.raises(Cancelled):
        skipping.run(MIXED, cancel=stop)
    assert skipping.profile(MIXED, runs=1)


def test_in_a_batcher_a_bad_request_fails_alone(skipping):
    bad = MIXED | {"ids": MIXED["ids"] + 1000}
    with onnxkiln.Batcher(skipping) as batcher:
        futures = [batcher.submit(each) for each in (MIXED, bad, batch("10"))]
        assert_close(futures[0].result(), zeroed(MIXED))
        assert_close(futures[2].result(), zeroed(batch("10")))
        assert isinstance(futures[1].exception(), InputError)


def test_it_reaches_patched_programs_and_kiln_files(tmp_path):
    with onnxkiln.patch(wait=True, target="native", padding="skip"):
        [tokens] = onnxruntime.InferenceSession(MODEL.SerializeToString()).run(["tokens"], MIXED)
    assert_close({"tokens": tokens}, {"tokens": zeroed(MIXED)["tokens"]})
    onnxkiln.prepare(MODEL, tmp_path / "model.kiln", target="native", padding="skip")
    with onnxkiln.load(tmp_path / "model.kiln") as session:
        assert_close(session.run(MIXED), zeroed(MIXED))


@pytest.mark.slow
def test_a_model_that_may_see_its_padding_warns_and_stays_right():
    model = encoder(head=EVERY_TOKEN, embed="x = CumSum<reverse = 1>(placed, unit)")
    with pytest.warns(RuntimeWarning, match="padding is computed all the same, because CumSum"):
        session = onnxkiln.load(model, target="native", padding="skip")
    with session:
        assert_close(session.run(MIXED), ort_answer(model, MIXED))


def test_the_check_catches_a_run_that_mishandles_padding(keeping, tmp_path):
    interface = executor_of(keeping).interface
    job = Job(save(MODEL, tmp_path), Options(), lambda _: None)

    def status(run):
        return check_padded(run, interface.padding, MIXED, Built(interface), job).status

    assert status(zeroed) == "passed"
    assert (
        status(lambda inputs: zeroed(inputs | {"attention_mask": inputs["ids"] * 0 + 1}))
        == "failed"
    )


def test_an_unknown_choice_is_refused():
    with pytest.raises(InputError, match="padding must be one of keep, skip"):
        onnxkiln.load(MODEL, padding="drop")


@pytest.mark.slow
def test_minilm():
    inputs = minilm_inputs(5, 40, padded=True)
    expected = ort_answer(minilm_path(), inputs)
    expected["last_hidden_state"][inputs["attention_mask"] == 0] = 0
    with onnxkiln.load(MINILM, target="native", padding="skip") as session:
        assert_close(session.run(inputs), expected)


@pytest.mark.slow
def test_the_server_skips_it(tmp_path):
    tensors = [
        {"name": name, "datatype": "INT64", "shape": array.shape, "data": array.ravel().tolist()}
        for name, array in MIXED.items()
    ]
    with serving(save(MODEL, tmp_path), "--target", "native", "--padding", "skip") as server:
        status, answer = server.ask("/v2/models/model/infer", {"inputs": tensors})
    assert status == 200, answer
    actual = {
        each["name"]: np.float32(each["data"]).reshape(each["shape"]) for each in answer["outputs"]
    }
    assert_close(actual, zeroed(MIXED))


@pytest.mark.slow
def test_bench_leaves_skipped_positions_out_of_the_difference(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    np.savez(tmp_path / "inputs.npz", **MIXED)
    command = ["bench", save(MODEL, tmp_path), "-i", tmp_path / "inputs.npz", "--rounds", 1]
    assert status_of([*map(str, command), "--target=native", "--padding=skip", "--json"]) == 0
    assert all(
        each["difference"] < 1e-5 for each in json.loads(capsys.readouterr().out)["standings"]
    )
