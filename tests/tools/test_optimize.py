"""`onnxkiln.optimize` and its command, from file to file."""

import json

import numpy as np
import onnx
import pytest

import onnxkiln
from onnxkiln import CheckError, InputError
from onnxkiln.cli.app import status_of
from onnxkiln.graph.passes import pipeline
from tests.support.many_inputs import recommender, recommender_inputs
from tests.support.models import (
    assert_close,
    build,
    minilm_inputs,
    minilm_path,
    normal,
    ort_answer,
    save,
)
from tests.support.traps import NAMES, trap


def dense(**options):
    text = "(float[N,64] x) => (float[N,64] y) { i = Identity(x) m = MatMul(i, w) y = Add(m, b) }"
    return build(text, {"w": normal(64, 64), "b": normal(64)}, **options)


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


@pytest.mark.parametrize("name", NAMES)
def test_every_trap_is_written_checked_and_right(name, tmp_path):
    result = onnxkiln.optimize(trap(name).model, tmp_path / "out.onnx")
    assert result.check.status == "passed"
    for inputs, expected in trap(name).data:
        assert_close(ort_answer(result.path, inputs), expected)


@pytest.mark.parametrize(("opset", "ir_version"), [(7, 3), (13, 7)])
def test_versions_and_metadata_are_kept(tmp_path, opset, ir_version):
    source = dense(opset=opset, ir_version=ir_version)
    source.doc_string, source.producer_name = "about", "maker"
    onnx.helper.set_model_props(source, {"labels": "a,b"})
    for tensor in source.graph.initializer if ir_version < 4 else ():
        source.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    written = onnx.load(onnxkiln.optimize(source, tmp_path / "out.onnx").path)
    for field in ("ir_version", "opset_import", "metadata_props", "doc_string", "producer_name"):
        assert getattr(written, field) == getattr(source, field)
    assert (written.graph.input, written.graph.output) == (source.graph.input, source.graph.output)


def test_other_domains_and_their_maps_are_kept(tmp_path):
    text = """(float[N,2] x) => (seq(map(int64, float)) y) {
        i = Identity(x)
        y = ai.onnx.ml.ZipMap <classlabels_int64s = [3, 4]> (i)
    }"""
    source = build(text, domains={"ai.onnx.ml": 1})
    result = onnxkiln.optimize(source, tmp_path / "out.onnx")
    assert result.check.status == "passed"
    assert onnx.load(result.path).graph.output == source.graph.output
    assert ort_answer(result.path, {"x": np.float32([[1, 2]])})["y"] == [{3: 1, 4: 2}]


def test_external_data_stays_external_and_the_source_is_safe(tmp_path):
    source = tmp_path / "in.onnx"
    onnx.save(dense(), source, save_as_external_data=True, location="taken.onnx.data")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in ("in.onnx", "taken.onnx"):
        with pytest.raises(InputError, match="would replace the input"):
            onnxkiln.optimize(source, tmp_path / name)
    result = onnxkiln.optimize(source, tmp_path / "out.onnx")
    assert result.path.stat().st_size < 1000 < result.bytes_after
    assert all(path.read_bytes() == content for path, content in before.items())
    inputs = {"x": normal(2, 64)}
    assert_close(ort_answer(result.path, inputs), ort_answer(source, inputs))


def test_a_result_that_disagrees_is_not_written(tmp_path, monkeypatch):
    def careless(model, **options):
        model.graph[-1].op_type = "Sub"
        return []

    monkeypatch.setattr(pipeline, "clean_up", careless)
    with pytest.raises(CheckError, match="nothing was written"):
        onnxkiln.optimize(dense(), tmp_path / "out.onnx")
    assert not list(tmp_path.iterdir())


def test_a_branch_that_pinned_sizes_rule_out_does_not_stop_the_check(tmp_path):
    text = """(float[N,M] x) => (float[N,?] y) {
        width = Shape <start = 1> (x)
        wide = Equal(width, four)
        y = If(wide) <then_branch = t () => (float[N,?] p) { p = MatMul(x, w) },
                      else_branch = e () => (float[N,?] q) { q = Relu(x) }>
    }"""
    source, out = build(text, {"four": [4], "w": normal(4, 4)}), tmp_path / "out.onnx"
    assert onnxkiln.optimize(source, out, shapes={"x": (None, 3)}).check.status == "passed"
    assert operators(out) == ["Relu"]
    with pytest.raises(InputError, match='"x" has shape'):
        onnxkiln.optimize(source, out, shapes={"x": (None, 3)}, samples={"x": normal(1, 4)})


def test_the_command_pins_skips_and_reports(tmp_path, capsys):
    source, out = str(save(dense(), tmp_path)), str(tmp_path / "out.onnx")
    assert status_of(["optimize", source, out]) == 0
    assert "3 -> 1" in capsys.readouterr().out
    flags = ["--shape", "x=5,64", "--skip", "fuse_gemm", "--json"]
    assert status_of(["optimize", source, out, *flags]) == 0
    assert json.loads(capsys.readouterr().out)["check"]["status"] == "passed"
    assert operators(out) == ["MatMul", "Add"]
    assert onnx.load(out).graph.output[0].type.tensor_type.shape.dim[0].dim_value == 5


def test_the_command_lists_passes_and_tells_wrong_usage_from_a_bad_model(tmp_path, capsys):
    source, out = str(save(dense(), tmp_path)), str(tmp_path / "out.onnx")
    assert status_of(["optimize", "--list-passes"]) == 0
    assert "fold_constants" in capsys.readouterr().out
    for arguments in ([], [out, "--skip", "none"], [out, "--narrow-inputs"], [str(tmp_path)]):
        assert status_of(["optimize", source, *arguments]) == 2
    (tmp_path / "empty.onnx").touch()
    assert status_of(["optimize", str(tmp_path / "empty.onnx"), out]) == 1


def test_all_flags_work_together(tmp_path):
    text = """(int64[N,1] a, int64[N,1] b) => (float[N,2,64] y) {
        ids = Concat <axis = 1> (a, b)
        e = Gather(table, ids)
        y = MatMul(e, w)
    }"""
    source = build(text, {"table": normal(64, 64), "w": normal(64, 64, seed=1)})
    flags = {"target": "webgpu", "narrow_inputs": True, "fp16": True, "merge_inputs": True}
    result = onnxkiln.optimize(source, tmp_path / "out.onnx", **flags)
    assert result.merged_inputs == {"merged_0": ["a", "b"]}
    assert result.bytes_after < 0.55 * result.bytes_before
    ids = np.int64([[[1], [2]], [[60], [5]]])
    expected = ort_answer(source, {"a": ids[0], "b": ids[1]})
    assert_close(ort_answer(result.path, {"merged_0": ids.astype(np.int32)}), expected, 5e-3)


def test_merged_members_that_are_split_again_fit_webgpu(tmp_path):
    names = [f"x{i}" for i in range(20)]
    inputs = ", ".join(f"float[4,3] {name}" for name in names)
    source = build(f"({inputs}) => (float[4,3] y) {{ y = Sum({', '.join(names)}) }}")
    result = onnxkiln.optimize(source, tmp_path / "out.onnx", target="webgpu", merge_inputs=True)
    assert result.check.status == "passed"
    assert onnxkiln.audit(result.path).passed


@pytest.mark.parametrize("target", ["ort", pytest.param("native", marks=pytest.mark.slow)])
def test_a_prepared_merged_model_takes_the_original_names(tmp_path, target):
    source = recommender(rows="N")
    result = onnxkiln.optimize(source, tmp_path / "out.onnx", merge_inputs=True)
    requests = [recommender_inputs(rows=1 + seed % 3, seed=seed) for seed in range(8)]
    onnxkiln.prepare(result.path, tmp_path / "out.kiln", target=target, samples=requests[:1])
    with onnxkiln.load(tmp_path / "out.kiln") as session, onnxkiln.Batcher(session) as batcher:
        assert batcher.reason is None
        futures = [batcher.submit(inputs) for inputs in requests]
        for inputs, future in zip(requests, futures, strict=True):
            assert_close(future.result(), ort_answer(source, inputs))
        inputs = dict(requests[0])
        for name, members in result.merged_inputs.items():
            inputs[name] = np.stack([inputs.pop(member) for member in members])
        assert_close(session.run(inputs), ort_answer(source, requests[0]))


@pytest.mark.slow
def test_minilm_loses_its_shape_arithmetic(tmp_path):
    result = onnxkiln.optimize(minilm_path(), tmp_path / "out.onnx")
    assert result.nodes_after <= 466  # What onnxslim leaves.
    inputs = minilm_inputs(3, 17, padded=True)
    assert_close(ort_answer(result.path, inputs), ort_answer(minilm_path(), inputs))
