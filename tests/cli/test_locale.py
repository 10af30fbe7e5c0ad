"""Names and paths that are not ASCII, in a locale that is."""

import pytest

from tests.support.models import build, normal
from tests.support.preparing import save_external
from tests.support.sessions import python

ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}

COMMANDS = """
    import os, sys
    from onnxkiln.cli.app import status_of

    assert sys.getfilesystemencoding() == "ascii"
    os.chdir(sys.argv[1])
    for command in sys.argv[2:]:
        assert status_of(command.split()) == 0, command
"""


@pytest.fixture
def folder(tmp_path):
    model = build("(float[N,32] x) => (float[N,48] y) { y = MatMul(x, w) }", {"w": normal(32, 48)})
    model.graph.output[0].name = model.graph.node[0].output[0] = "出力"
    (tmp_path / "é").mkdir()
    return save_external(model, tmp_path / "é/modèle.onnx", "pöids.bin").parent


def test_printing_spells_out_what_it_cannot_encode(folder):
    printed = python(COMMANDS, folder, "inspect modèle.onnx", **ASCII)
    assert "\\u51fa\\u529b: float32, Nx48" in printed


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", "ort"])
def test_models_caches_and_outputs_may_have_any_name(folder, target):
    commands = [
        f"prepare modèle.onnx -o ü.kiln --target {target}",
        f"profile modèle.onnx --runs 1 --target {target}",
        "run ü.kiln -o out",
        "optimize ü.kiln ö.onnx",
        "cache list",
    ]
    printed = python(COMMANDS, folder, *commands, ONNXKILN_CACHE=folder / "caché", **ASCII)
    assert str(folder / "modèle.onnx") in printed
    assert (folder / "out/出力.npy").exists() and (folder / "ö.onnx.data").exists()
