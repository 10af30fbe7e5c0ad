import json
import os

import onnxruntime

import onnxkiln
from onnxkiln.cli.app import status_of
from tests.support.sessions import python


def test_it_shows_the_machine_and_the_cache(empty_cache, capsys):
    assert status_of(["doctor", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert 1 <= found["cores"] <= os.cpu_count()
    assert found["targets"]["native"]["usable"] and found["targets"]["ort"]["usable"]
    assert found["providers"] == onnxruntime.get_available_providers()
    assert found["cache"]["path"] == str(empty_cache) and found["cache"]["entries"] == 0
    assert found["problems"] == []


def test_two_builds_of_onnx_runtime_clash_and_a_plugin_does_not(tmp_path, monkeypatch):
    for name, module in [("onnxruntime-gpu", "onnxruntime"), ("onnxruntime-ep-x", "plugin")]:
        folder = tmp_path / f"{name.replace('-', '_')}-1.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        (folder / "RECORD").write_text(f"{module}/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    [problem] = onnxkiln.doctor().problems
    assert "onnxruntime and onnxruntime-gpu clash" in problem


def test_missing_runtimes_are_an_answer():
    printed = python(
        """
        import sys
        sys.modules["onnxruntime"] = sys.modules["llvmlite"] = None
        from onnxkiln.cli.app import main
        main(["doctor"])
        """
    )
    assert "ort: ONNX Runtime cannot be imported" in printed
    assert "native: usable" not in printed
