"""`onnxkiln audit` needs no GPU. tests/graph/webgpu/test_on_gpu.py holds it against real ones."""

import json
from pathlib import Path

import pytest

import onnxkiln
from onnxkiln.cli.app import status_of
from tests.support.models import build, save
from tests.support.webgpu_graphs import deformable_block, wide_split


def test_shapes_sizes_and_bounds_take_no_buffer() -> None:
    text = """(float[4,6] x) => (float[?,?] y, float[?,?] z) {
        [reshape] a = Reshape(x, shape) [slice] b = Slice(a, zero, two, zero, one)
        [clip] c = Clip(b, low, high) [pad] d = Pad(c, pads, low) [resize] e = Resize(d, , scales)
        [split] f, z = Split(e, parts) [add] y = Add(f, z)
    }"""
    integers = {
        "shape": [6, 4],
        "zero": [0],
        "one": [1],
        "two": [2],
        "pads": [0] * 4,
        "parts": [1, 1],
    }
    audit = onnxkiln.audit(build(text, integers | {"low": 0.0, "high": 1.0, "scales": [1.0, 2.0]}))
    single = dict.fromkeys(("reshape", "slice", "clip", "pad", "resize"), 2)
    assert audit.buffers == single | {"split": 3, "add": 3}
    assert audit.passed and audit.int64 == ()


@pytest.mark.parametrize(("parts", "limit", "fits"), [(7, 8, True), (8, 8, False), (8, 9, True)])
def test_a_split_fits_if_it_leaves_a_buffer_for_its_input(
    parts: int, limit: int, fits: bool
) -> None:
    audit = onnxkiln.audit(wide_split(parts), max_buffers=limit)
    faults = {(f.kind, f.builds) for f in audit.findings if f.operator == "Split"}
    assert faults == (set() if fits else {("wrong", ("jsep",)), ("fails", ("native",))})


def test_a_tensor_over_the_binding_limit_is_found_once_its_shape_is_known() -> None:
    model = build("(float[N,1024,1024] x) => (float[N,1024,1024] y) { y = Relu(x) }")
    assert onnxkiln.audit(model).unsized == 2
    assert onnxkiln.audit(model, shapes={"x": (32, 1024, 1024)}).passed
    audit = onnxkiln.audit(model, shapes={"x": (33, 1024, 1024)})
    assert audit.oversized == {"x": 33 * 2**22, "y": 33 * 2**22}
    assert not audit.passed


def test_constant_arithmetic_is_no_finding() -> None:
    text = """(float[2,3] x) => (float[6] y) {
        a = Constant<value_ints=[2]>() b = Constant<value_ints=[3]>() n = Mul(a, b)
        y = Reshape(x, n)
    }"""
    assert onnxkiln.audit(build(text)).passed


def test_a_cast_that_would_lose_bits_is_silently_wrong() -> None:
    audit = onnxkiln.audit(build("(float[2] x) => (int64[2] y) { y = Cast<to=7>(x) }"))
    assert {(f.kind, f.builds) for f in audit.findings} == {
        ("wrong", ("native",)),
        ("cpu", ("jsep",)),
    }
    assert audit.int64 == ("y",)


def test_an_unknown_operator_runs_on_the_cpu() -> None:
    model = build("(float[2] x) => (float[2] y) { [own] y = acme.Frob(x) }", domains={"acme": 1})
    assert onnxkiln.audit(model).on_cpu("jsep") == ["own"]


def test_the_command_exits_1_before_optimizing_and_0_after(
    tmp_path: Path, capsys: pytest.CaptureFixture[str]
) -> None:
    before, after = str(save(deformable_block(size=4), tmp_path)), str(tmp_path / "after.onnx")
    assert status_of(["audit", before, "--for", "webgpu"]) == 1
    printed = capsys.readouterr().out
    for words in (
        "silently wrong",
        "GatherND",
        "rank 5",
        "no kernel for Sum",
        "25 storage buffers",
    ):
        assert words in printed

    assert status_of(["optimize", before, "-o", after, "--for", "webgpu"]) == 0
    capsys.readouterr()
    assert status_of(["audit", after, "--for", "webgpu", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["findings"], report["int64"], max(report["buffers"].values())) == ([], [], 8)


@pytest.mark.parametrize("flags", [["--for", "cuda"], ["--max-buffers", "1"], ["--shape", "z=1"]])
def test_wrong_usage_exits_2(flags: list[str], tmp_path: Path) -> None:
    assert status_of(["audit", str(save(wide_split(), tmp_path)), *flags]) == 2


def test_the_command_prints_one_row_for_each_cause(tmp_path, capsys):
    sums = " ".join(f"[sum{n}] x{n + 1} = Sum(x{n}, x0, x0)" for n in range(30))
    model = save(build(f"(float[4] x0) => (float[4] x30) {{ {sums} }}"), tmp_path)
    assert status_of(["audit", str(model)]) == 1
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "Sum" in line]
    assert rows and all("30" in row and "sum0" in row for row in rows)
