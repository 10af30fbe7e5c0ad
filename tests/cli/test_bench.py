import json
import sys

import onnx
import pytest

from onnxkiln.cli.app import status_of
from onnxkiln.tools.bench import race, rounds
from tests.support.models import build, normal, save
from tests.support.native import has_format

PRODUCT = "(float[N,64] x) => (float[N,64] y) { y = MatMul(x, w) }"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(race, "STARTS", 1)
    monkeypatch.setattr(rounds, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(rounds, "TURN_SECONDS", 0.001)


@pytest.fixture
def without_openvino(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)


def measured(path, capsys, *arguments):
    assert status_of(["bench", str(path), "--rounds", "2", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_contenders_take_turns_to_go_first():
    calls = []

    def call(name):
        return lambda: calls[-1:] == [name] or calls.append(name)

    times = rounds.alternate({name: call(name) for name in "abc"}, 3)
    assert "".join(calls) == "abc" + "abc" + "bca" + "cab"
    assert [len(each) for each in times.values()] == [3, 3, 3]


@pytest.mark.usefixtures("without_openvino")
def test_reports_every_figure_beside_onnx_runtime(tmp_path, capsys):
    path = save(build(PRODUCT, {"w": normal(64, 64)}), tmp_path)
    result = measured(path, capsys, "--target", "native", "--threads", "1", "--shape", "x=5,64")
    assert (result["target"], result["threads"], result["shapes"]) == ("native", 1, {"x": [5, 64]})
    assert [each["runtime"] for each in result["standings"]] == ["onnxkiln", "onnxruntime"]
    for each in result["standings"]:
        assert min(each["latency"], each["warm_start"], each["private_memory"]) > 0
        assert each["difference"] < 1e-5
    assert "not installed" in result["absent"]["openvino"]
    assert result["auto"] is None  # The product is too small to gain.


@pytest.mark.slow
@pytest.mark.skipif(not has_format("int16"), reason="int16 is for x86")
@pytest.mark.usefixtures("without_openvino")
def test_shows_what_auto_precision_would_gain(tmp_path, capsys):
    path = save(build(PRODUCT.replace("64", "256"), {"w": normal(256, 256)}), tmp_path)
    assert status_of(["bench", str(path), "--rounds", "1"]) == 0
    output = capsys.readouterr().out
    plain, auto = (
        line.split() for line in output.splitlines()[3:] if line.startswith("onnxkiln  ")
    )
    assert (plain[1], auto[1]) == ("f32", "auto")
    assert float(plain[-1]) < 1e-5 < float(auto[-1]) < 1e-3
    assert "With --precision auto it runs" in output


@pytest.mark.slow
@pytest.mark.usefixtures("without_openvino")
def test_prints_a_table_and_no_difference_for_a_random_model(tmp_path, capsys):
    path = save(build("(float[8] x) => (float[8] y) { y = RandomNormalLike(x) }"), tmp_path)
    assert status_of(["bench", str(path), "--rounds", "1", "--target", "ort"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert next(line for line in lines if line.startswith("ONNX Runtime")).endswith(" -")
    assert any("times as fast as ONNX Runtime" in line for line in lines)


@pytest.mark.system
def test_openvino_computes_in_float32_and_peers_read_symlinked_external_data(tmp_path, capsys):
    model = build(PRODUCT, {"w": normal(64, 64)})
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    (snapshot := tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "data"):
        (snapshot / name).symlink_to(tmp_path / name)
    result = measured(snapshot / "model.onnx", capsys, "--target", "ort")
    assert result["absent"] == {}
    assert [each["difference"] < 1e-5 for each in result["standings"]] == [True] * 3
