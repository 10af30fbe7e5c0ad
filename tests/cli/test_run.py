"""`onnxkiln run` and `onnxkiln profile`."""

import errno
import json

import numpy as np
import onnx
import pytest

from onnxkiln import InputError, load
from onnxkiln.cli.app import status_of
from onnxkiln.cli.output_files import check_destination, write_outputs
from tests.support.models import assert_close, save
from tests.support.sessions import lookup_answer, lookup_inputs, lookup_model

INPUTS = lookup_inputs()
EXPECTED = lookup_answer(INPUTS)


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(lookup_model(), tmp_path)
    np.savez("inputs.npz", **INPUTS)
    np.save("ids.npy", INPUTS["ids"])

    def run(name, *arguments, status=0):
        assert status_of([name, "model.onnx", "--target", "ort", *arguments]) == status
        out, err = capsys.readouterr()
        return err if status else out

    return run


def test_it_summarizes_and_saves_the_outputs(command):
    printed = command("run", "inputs.npz", "-o", "outputs.npz")
    [line] = (line for line in printed.splitlines() if "pooled" in line)
    assert "2×35" in line and f"{EXPECTED['pooled'].max():.4g}" in line
    with np.load("outputs.npz") as saved:
        assert_close(dict(saved), EXPECTED)


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "inputs.npz", "-o", "./inputs.npz"),
        ("run", "--sample", "inputs.npz", "-o", "inputs.npz"),
        ("run", "ids=tokens.npy", "--shape", "mask=2,7", "-o", "."),
        ("profile", "--trace", "model.onnx"),
        ("profile", "-i", "inputs.npz", "--trace", "inputs.npz"),
    ],
)
def test_an_output_does_not_replace_an_input(command, tmp_path, arguments):
    np.save("tokens.npy", INPUTS["ids"])
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    assert "would replace the input" in command(*arguments, status=2)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before


def test_a_trace_from_python_does_not_replace_the_model(tmp_path):
    path = save(lookup_model(), tmp_path)
    with load(path, target="ort") as session:
        profile = session.profile(INPUTS, runs=1)
    with pytest.raises(InputError, match="would replace the input"):
        profile.write_chrome_trace(path)


def test_a_failed_save_keeps_the_earlier_outputs(command, tmp_path, monkeypatch):
    def full(file, array):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "out.npz").write_bytes(b"earlier")
    monkeypatch.setattr(np, "save", full)
    assert "No space left" in command("run", "inputs.npz", "-o", "out.npz", status=1)
    assert (tmp_path / "out.npz").read_bytes() == b"earlier"


def test_json_in_and_out(command, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps({n: a.tolist() for n, a in INPUTS.items()}))
    summary = json.loads(command("run", "--input", "in.json", "--json", "-o", "out.json"))
    assert summary["target"] == "ort"
    assert summary["outputs"][1]["mean"] == pytest.approx(EXPECTED["pooled"].mean(), rel=1e-4)
    saved = json.loads((tmp_path / "out.json").read_text())
    assert_close({name: np.float32(values) for name, values in saved.items()}, EXPECTED)


def test_inputs_are_generated_in_the_shape_asked_for(command):
    summary = json.loads(command("run", "--shape", "mask=3,11", "--json"))
    assert [each["shape"] for each in summary["outputs"]] == [[3, 11, 35], [3, 35], [3, 11]]


def test_a_forgotten_input_is_generated_only_on_request(command):
    assert '"mask" is missing' in command("run", "ids=ids.npy", status=2)
    assert 'Did you mean "mask"' in command("run", "--shape", "masks=2,7", status=2)
    command("run", "ids=ids.npy", "--shape", "mask=2,7", "-o", "saved")
    assert_close({"tokens": np.load("saved/tokens.npy")}, {"tokens": EXPECTED["tokens"]})


def test_outputs_with_awkward_names_are_all_saved(tmp_path):
    outputs = {"file": np.arange(1), "../a": np.arange(2), "..:a": np.arange(3)}
    write_outputs(outputs, tmp_path / "all.npz")
    with np.load(tmp_path / "all.npz") as saved:
        assert_close(dict(saved), outputs)
    write_outputs(outputs, tmp_path / "folder")
    assert sorted(len(np.load(path)) for path in (tmp_path / "folder").iterdir()) == [1, 2, 3]
    write_outputs({"y": np.arange(4)}, tmp_path / "y.pb")
    assert onnx.numpy_helper.to_array(onnx.load_tensor(tmp_path / "y.pb")).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["three.npy", "three.xlsx", "absent/three.npz"])
def test_a_destination_that_cannot_work_is_refused_before_the_run(tmp_path, name):
    with pytest.raises(InputError):
        check_destination(tmp_path / name, 3)


def test_profile_lists_operators_and_kernels_and_writes_a_trace(command, tmp_path):
    printed = command("profile", "-i", "inputs.npz", "--runs", "2", "--trace", "trace.json")
    assert all(word in printed for word in ("GFLOP/s", "Gather", "lookup"))
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    profile = json.loads(command("profile", "--runs", "1", "--json"))
    assert sum(each["share"] for each in profile["operators"]) == pytest.approx(1)
