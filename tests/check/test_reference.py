import time
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxkiln import InputError, ModelError
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from tests.support.models import assert_close, build, normal

PRODUCT = "(float[N,64] x) => (float[N,K] y) { product = MatMul(x, w)  y = Relu(product) }"


def test_reads_symlinked_external_data_and_ignores_a_foreign_opset(tmp_path):
    w, x = normal(64, 64), normal(2, 64)
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir(), snapshot.mkdir()
    model = build(PRODUCT, {"w": w}, domains={"ai.onnx.ml": 99})
    onnx.save(model, blobs / "model.onnx", save_as_external_data=True, location="data")
    for name in ("model.onnx", "data"):
        (snapshot / name).symlink_to(blobs / name)
    answer = Reference(read_model(snapshot / "model.onnx")).run({"x": x})
    assert_close(answer, {"y": np.maximum(x @ w, 0)})


def test_runs_weights_over_two_gigabytes_without_copying_them(tmp_path):
    rows, width = 2**21 + 1, 256
    with (tmp_path / "table").open("wb") as file:  # A sparse file: only its last row is stored.
        file.seek((rows - 1) * width * 4)
        file.write(normal(width).tobytes())
    model = build("(int64[N] ids) => (float[N,256] y) { y = Gather(table, ids) }")
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, width])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    tracemalloc.start()
    answer = Reference(read_model(tmp_path / "model.onnx")).run({"ids": np.array([0, rows - 1])})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(answer, {"y": np.stack([np.zeros(width, np.float32), normal(width)])})
    assert peak < 2**26


def test_branches_keep_their_own_large_weights_of_one_name():
    model = build("""(float[2048] x, bool flag) => (float[2048] y) {
        y = If(flag) <
            then_branch = first () => (float[2048] a) { a = Add(x, w) },
            else_branch = second () => (float[2048] b) { b = Add(x, w) }
        >
    }""")
    weights = [normal(2048, seed=seed) for seed in (1, 2)]
    for branch, weight in zip(model.graph.node[0].attribute, weights, strict=True):
        branch.g.initializer.append(numpy_helper.from_array(weight, "w"))
    reference, x = Reference(read_model(model)), normal(2048)
    for flag, weight in zip((True, False), weights, strict=True):
        assert_close(reference.run({"x": x, "flag": np.array(flag)}), {"y": x + weight})


def test_a_large_default_can_be_replaced():
    default, given = normal(2048), normal(2048, seed=1)
    model = build("(float[2048] x) => (float[2048] y) { y = Neg(x) }", {"x": default})
    reference = Reference(read_model(model))
    assert_close(reference.run({}), {"y": -default})
    assert_close(reference.run({"x": given}), {"y": -given})


def test_exposes_inner_values_and_leaves_the_model_as_it_was():
    w, x = normal(64, 64), normal(2, 64)
    model = read_model(build(PRODUCT, {"w": w}))
    answer = Reference(model, expose=["product"]).run({"x": x})
    assert_close(answer, {"y": np.maximum(x @ w, 0), "product": x @ w})
    assert (len(model.graph.inputs), len(model.graph.outputs)) == (1, 1)
    assert model.graph.initializers["w"].const_value is not None


def test_tells_a_bad_model_from_a_bad_input():
    foreign = build("(float[2] x) => (float[2] y) { y = acme.Magic(x) }", domains={"acme": 1})
    with pytest.raises(ModelError, match="Magic"):
        Reference(read_model(foreign))
    with pytest.raises(InputError, match="x"):
        Reference(read_model(build(PRODUCT, {"w": normal(64, 2)}))).run({"x": normal(2, 3)})


def test_stops_a_loop_that_never_ends():
    model = build(
        """(float x) => (float y) {
            y = Loop("", yes, x) <body = body (int64 i, bool go, float a) => (bool on, float b) {
                on = Identity(go)
                b = Neg(a)
            }>
        }""",
        {"yes": True},
    )
    with pytest.raises(InputError, match=r"more than 0\.05 s"):
        Reference(read_model(model)).run({"x": normal()}, timeout=0.05)


def test_time_spent_waiting_for_a_cpu_does_not_count(monkeypatch):
    w, x = normal(64, 64), normal(2, 64)
    reference = Reference(read_model(build(PRODUCT, {"w": w})))
    run = reference._session.run
    monkeypatch.setattr(time, "process_time", lambda: 0.0)
    monkeypatch.setattr(reference._session, "run", lambda *args: time.sleep(0.1) or run(*args))
    assert_close(reference.run({"x": x}, timeout=0.01), {"y": np.maximum(x @ w, 0)})
