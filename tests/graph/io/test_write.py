"""Writing standard files, whole or not at all."""

import errno
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxkiln import KilnError
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.io.write import staged_model, write_model
from tests.support.models import assert_close, build, normal, ort_answer


def source():
    model = build(
        """(float[N,33] x, bool c) => (float[N,33] y) {
            a = MatMul(x, w)
            b = Add(a, small)
            y = If(c) <
                then_branch = t () => (float[N,33] p) { p = MatMul(b, inner) },
                else_branch = e () => (float[N,33] q) { q = MatMul(b, v) }
            >
        }""",
        {"w": normal(33, 33), "small": normal(33), "v": normal(33, 33, seed=1)},
    )
    inner = onnx.numpy_helper.from_array(normal(33, 33, seed=2), "inner")
    model.graph.node[2].attribute[0].g.initializer.append(inner)
    return model


@pytest.mark.parametrize("external", [False, True])
def test_the_file_is_standard_and_gives_the_same_answers(tmp_path, external):
    write_model(read_model(source()), tmp_path / "out.onnx", external=external)
    assert (
        sorted(path.name for path in tmp_path.iterdir())
        == ["out.onnx", "out.onnx.data"][: 1 + external]
    )
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    for condition in (True, False):
        inputs = {"x": normal(2, 33), "c": np.array(condition)}
        assert_close(ort_answer(tmp_path / "out.onnx", inputs), ort_answer(source(), inputs), 0)


def test_a_data_file_is_replaced_only_if_it_serves_the_output_alone(tmp_path):
    model, path = read_model(source()), tmp_path / "out.onnx"
    write_model(model, path, external=True)
    write_model(model, path, external=True)
    (tmp_path / "old.onnx").write_bytes(path.read_bytes())
    with pytest.raises(KilnError, match=r"holds the weights of .*old\.onnx"):
        write_model(model, path, external=True)
    for name in ("old.onnx", "out.onnx"):
        (tmp_path / name).unlink()
    with pytest.raises(KilnError, match="is no part of"):
        write_model(model, path, external=True)


def test_a_refusal_leaves_the_old_file(tmp_path):
    (tmp_path / "out.onnx").write_bytes(b"old")
    with pytest.raises(LookupError), staged_model(read_model(source()), tmp_path / "out.onnx"):
        raise LookupError
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(KilnError, match="No space left"):
        write_model(read_model(source()), tmp_path / "out.onnx", external=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_weights_over_2_gb_go_to_a_second_file(tmp_path):
    text = "(int64[N] i) => (float[N,1024] y) { y = Gather(table, i) }"
    model = read_model(build(text, {"table": normal(1, 1024)}))
    table = np.zeros((2**19 + 8, 1024), np.float32)
    table[-1] = 7
    model.graph.initializers["table"].const_value = ir.Tensor(table)
    write_model(model, tmp_path / "out.onnx")
    try:
        assert (tmp_path / "out.onnx").stat().st_size < 1000
        again = read_model(tmp_path / "out.onnx").graph.initializers["table"].const_value.numpy()
        assert again.shape == table.shape
        assert (again[-1] == 7).all()
    finally:
        (tmp_path / "out.onnx.data").unlink()
