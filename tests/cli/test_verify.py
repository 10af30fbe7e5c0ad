import json

import pytest

from onnxkiln.cli.app import status_of
from tests.support.models import build, save


@pytest.fixture
def models(tmp_path):
    text = "(float[N] x) => (float[N] y) {{ inner = {}(x)  y = Neg(inner) }}"
    return [str(save(build(text.format(op)), tmp_path, f"{op}.onnx")) for op in ("Relu", "Abs")]


def test_agreement_exits_with_0_and_prints_each_error(models, capsys):
    assert status_of(["verify", models[0], models[0], "--shape", "x=40"]) == 0
    assert capsys.readouterr().out.split()[:5] == ["output", "error", "y", "0", "passed:"]


def test_disagreement_exits_with_1_and_names_the_tensor(models, capsys):
    assert status_of(["verify", *models]) == 1
    assert 'The first tensor that diverges is "inner", from Relu' in capsys.readouterr().out


def test_inputs_come_from_a_file_and_the_result_as_json(models, tmp_path, capsys):
    (tmp_path / "x.json").write_text('{"x": [-1, 4]}')
    assert status_of(["verify", *models, "-i", str(tmp_path / "x.json"), "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["check"]["status"], result["outputs"]["y"]["error"]) == ("failed", 0.25)


def test_comparing_nothing_is_no_success(tmp_path, capsys):
    model = build("(float[2] x) => (float[2] y) { y = acme.Magic(x) }", domains={"acme": 1})
    assert status_of(["verify", *[str(save(model, tmp_path))] * 2]) == 1
    assert "not checked" in capsys.readouterr().out


def test_a_missing_model_is_named(models, capsys):
    assert status_of(["verify", models[0], "nowhere.onnx"]) == 1
    assert "nowhere.onnx does not exist" in capsys.readouterr().err
