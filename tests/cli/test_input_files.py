import json

import numpy as np
import onnx
import pytest

from onnxkiln import InputError
from onnxkiln.base.specs import TensorSpec
from onnxkiln.cli.input_files import read_inputs
from tests.support.models import assert_close

ARRAYS = {"ids": np.array([[1, 2**53 + 1]]), "mask": np.float32([[0.5, -np.inf]])}
SPECS = [TensorSpec(name, array.dtype, ("batch", 2)) for name, array in ARRAYS.items()]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, (name, array) in enumerate(ARRAYS.items()):
        np.save(f"{name}.npy", array)
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), f"{name}.pb")
        onnx.save_tensor(onnx.numpy_helper.from_array(array), f"input_{number}.pb")
    np.savez("named.npz", **ARRAYS)
    np.savez("unnamed.npz", *ARRAYS.values())
    return tmp_path


@pytest.mark.parametrize(
    "arguments",
    [
        ["named.npz"],
        ["unnamed.npz"],
        ["mask=mask.npy", "ids=ids.npy"],
        ["mask.npy", "ids.npy"],
        ["mask=named.npz", "input_0.pb"],
        ["mask.pb", "ids.pb"],
        ["."],
    ],
)
def test_every_format_gives_the_same_arrays(arguments):
    assert_close(dict(sorted(read_inputs(arguments, SPECS).items())), ARRAYS, 0)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("infinity", ["-Infinity", '"-Infinity"'])
def test_json_takes_the_models_dtypes_exactly(folder, encoding, infinity):
    text = f'{{\r\n"ids": [[1.0, {2**53 + 1}]], "mask": [[5e-1, {infinity}]]}}'
    (folder / "inputs.json").write_text(text, encoding)
    assert_close(read_inputs(["inputs.json"], SPECS), ARRAYS, 0)


def test_a_bare_json_array_is_for_the_only_input(folder):
    (folder / "x.json").write_text(json.dumps([[1, 2]]))
    assert_close(read_inputs(["x.json"], SPECS[1:]), {"mask": np.float32([[1, 2]])})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"ids": [[1.5]]}', '"ids" is int64, and cannot hold 1.5'),
        ("a.json", '{"ids": [[1e30]]}', "cannot hold 1e"),
        ("a.json", '{"ids": [[NaN]]}', "cannot hold NaN"),
        ("a.json", '{"ids": [["1"]]}', 'cannot hold "1"'),
        ("a.json", '{"ids": [[null]]}', "cannot hold null"),
        ("a.json", '{"mask": [[1e39]]}', "cannot hold 1e"),
        ("a.json", '{"ids": [[1, 2], [3]]}', "rows of different lengths"),
        ("a.json", '{"ids": [1], "ids": [2]}', 'gives "ids" twice'),
        ("a.json", '{"ids": [1,]}', "line 1 column"),
        ("a.json", "[1]", "does not say which input"),
        ("a.json", "", "valid JSON"),
        ("a.npy", "1 2 3", "not a NumPy file"),
        ("a.npz", "PK cut off", "cannot read a.npz"),
        ("a.pb", "text", "not an ONNX TensorProto"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_inputs([name], SPECS)


def test_pickles_missing_files_and_repeats_are_refused():
    np.save("objects.npy", np.array([{}]))
    for arguments, message in [
        (["ids=objects.npy"], "plain NumPy arrays"),
        (["ids=absent.npy"], "cannot read absent.npy"),
        (["named.npz", "ids.pb"], '"ids" is given twice'),
        (["other=named.npz"], 'no array "other"'),
    ]:
        with pytest.raises(InputError, match=message):
            read_inputs(arguments, SPECS)
