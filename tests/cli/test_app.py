import pytest

import onnxkiln
from onnxkiln import InputError
from onnxkiln.cli.app import COMMANDS, status_of
from onnxkiln.cli.arguments import parse_provider, parse_shapes
from tests.support.sessions import python

HELP_WITHOUT_HEAVY_IMPORTS = """
    import runpy, sys
    from onnxkiln.cli.app import COMMANDS
    from onnxkiln.cli.app import status_of

    sys.argv = ["onnxkiln", "--help"]
    try:
        runpy.run_module("onnxkiln", run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 0
    assert not {"numpy", "typer"} & sys.modules.keys()
    for name in COMMANDS:
        assert status_of([name, "--help"]) == 0
        assert not {"onnx", "onnx_ir", "onnxruntime", "llvmlite"} & sys.modules.keys(), name
"""


def test_help_imports_nothing_heavy():
    printed = python(HELP_WITHOUT_HEAVY_IMPORTS)
    assert all(f"Usage: onnxkiln {name}" in printed for name in COMMANDS)


def test_the_version(capsys):
    assert status_of(["--version"]) == 0
    assert capsys.readouterr().out == f"onnxkiln {onnxkiln.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "Usage"),
        (["rnu"], 2, 'Did you mean "run"'),
        (["run"], 2, "MODEL"),
        (["run", "m.onnx", "--unknown"], 2, "--unknown"),
        (["run", "m.onnx", "--target", "tpu"], 2, "tpu"),
        (["run", "m.onnx", "--shape", "x=one"], 2, "--shape takes"),
        (["run", "no such.onnx"], 1, "error: no such.onnx does not exist"),
        (["inspect", "no such.onnx"], 1, "error: no such.onnx does not exist"),
    ],
)
def test_a_mistake_gets_a_message_and_its_status(capsys, arguments, status, message):
    assert status_of(arguments) == status
    out, err = capsys.readouterr()
    assert message in err and not out


def test_shapes_in_the_ways_people_write_them():
    texts = ["a=1,3", "b=2x?x4", "c=[5, -1]", "scalar=", "odd=name=7"]
    assert parse_shapes(texts) == {
        "a": (1, 3),
        "b": (2, None, 4),
        "c": (5, None),
        "scalar": (),
        "odd=name": (7,),
    }
    for text in ("1,3", "a=1.5", "a=-2", "a=1,,3"):
        with pytest.raises(InputError):
            parse_shapes([text])


def test_provider_options_may_hold_commas():
    options = {"device_type": "AUTO:GPU,CPU", "device_id": "1"}
    assert parse_provider("Name:device_type=AUTO:GPU,CPU,device_id=1") == ("Name", options)
