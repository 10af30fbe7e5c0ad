import json

import pytest

import onnxkiln
from onnxkiln import InputError, UnsupportedError
from onnxkiln.cli.app import status_of
from tests.support.models import build, save
from tests.support.sessions import BIAS, TABLE, WEIGHT, lookup_model


def test_it_reports_the_model_and_what_the_native_engine_makes_of_it(tmp_path, capsys):
    path = str(save(lookup_model(), tmp_path))
    assert status_of(["inspect", path, "--shape", "ids=4,100", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [spec["name"] for spec in found["inputs"]] == ["ids", "mask"]
    assert found["operators"] == {node.op_type: 1 for node in lookup_model().graph.node}
    assert found["weight_bytes"] == TABLE.nbytes + WEIGHT.nbytes + BIAS.nbytes + 2 * 8
    assert found["arena"]["shapes"] == {"ids": [4, 100], "mask": [4, 100]}
    assert found["targets"]["native"]["usable"] and found["targets"]["ort"]["usable"]
    assert any({"product", "shift"} <= set(rewrite["nodes"]) for rewrite in found["rewrites"])

    assert status_of(["inspect", path, "--ir", found["kernels"][0]]) == 0
    assert "define " in capsys.readouterr().out


def test_it_shows_assembly_for_another_cpu():
    found = onnxkiln.inspect(lookup_model(), cpu="armv8-a")
    assert "fmla" in "".join(map(found.assembly, found.kernels))
    with pytest.raises(InputError, match="no kernel"):
        found.llvm_ir("absent")


def test_it_says_why_a_target_cannot_run_the_model(tmp_path, capsys):
    text = "(float[2] x) => (float[2] y) { y = my.domain.Mystery(x) }"
    model = build(text, domains={"my.domain": 1})
    found = onnxkiln.inspect(model)
    assert all("Mystery" in status.reason for status in found.targets.values())
    with pytest.raises(UnsupportedError, match="Mystery"):
        found.llvm_ir("any")
    assert status_of(["inspect", str(save(model, tmp_path))]) == 0
    assert "1 × my.domain.Mystery" in capsys.readouterr().out
