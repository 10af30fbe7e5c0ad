"""Wide nodes, GatherND and operators without a kernel are respelled without changing an answer."""

import numpy as np
import onnx
import pytest

import onnxkiln
from tests.support import traps
from tests.support.fitting import assert_same_answers, fitted, operators
from tests.support.models import assert_close, build, normal, ort_answer


def listed(prefix: str, count: int, kind: str = "") -> str:
    return ", ".join(f"{kind} {prefix}{index}" for index in range(count))


def widest(model: onnx.ModelProto) -> int:
    return max(onnxkiln.audit(model).buffers.values())


@pytest.mark.parametrize("limit", [4, 8, 10])
@pytest.mark.parametrize("operator", ["Concat<axis=-1>", "Sum", "Mean", "Max", "Min"])
def test_many_inputs_fit_the_limit(operator: str, limit: int) -> None:
    signature = f"({listed('x', 60, 'float[N,2]')}) => (float[N,?] y)"
    source = build(f"{signature} {{ y = {operator}({listed('x', 60)}) }}")
    result, _ = fitted(source, max_buffers=limit)
    inputs = {f"x{index}": normal(3, 2, seed=index) for index in range(60)}
    assert_same_answers(result, source, inputs, tolerance=1e-6)
    assert widest(result) <= limit
    assert onnxkiln.audit(result, max_buffers=limit).findings == ()


def test_a_node_within_the_limit_is_left_alone() -> None:
    signature = f"({listed('x', 7, 'float[2]')}) => (float[14] y)"
    text = f"{signature} {{ y = Concat<axis=0>({listed('x', 7)}) }}"
    assert fitted(build(text))[1] == []


@pytest.mark.parametrize(
    ("opset", "declared", "size", "call"),
    [
        (17, "40", 40, "Split<axis=1>(x)"),
        (17, "M", 40, "Split<axis=1>(x)"),
        (11, "M", 40, "Split<axis=-1>(x)"),
        (17, "M", 190, "Split<axis=-1>(x, sizes)"),
        (11, "190", 190, f"Split<axis=1, split={list(range(20))}>(x)"),
        (18, "58", 58, "Split<axis=1, num_outputs=20>(x)"),
        (18, "M", 58, "Split<axis=1, num_outputs=20>(x)"),
    ],
)
def test_a_wide_split_becomes_a_tree(opset: int, declared: str, size: int, call: str) -> None:
    signature = f"(float[2,{declared}] x) => ({listed('y', 20, 'float[2,?]')})"
    text = f"{signature} {{ {listed('y', 20)} = {call} }}"
    source = build(text, {"sizes": np.arange(20)}, opset=opset)
    for limit in (4, 8):
        result, rewrites = fitted(source, max_buffers=limit)
        assert_same_answers(result, source, {"x": normal(2, size)})
        assert widest(result) <= limit or (opset, declared, limit) == (11, "M", 4)
        assert rewrites


def test_a_split_by_sizes_known_only_at_run_time_becomes_a_tree() -> None:
    outputs = listed("y", 11, "float[?]")
    source = build(
        f"(float[M] x, int64[11] s) => ({outputs}) {{ {listed('y', 11)} = Split(x, s) }}"
    )
    result, _ = fitted(source)
    assert_same_answers(result, source, {"x": normal(55), "s": np.arange(11)})
    assert widest(result) <= 8


def test_wide_nodes_in_a_branch_are_split_too() -> None:
    twelve = ", ".join("x" * 12)
    text = f"""(float[2] x, bool flag) => (float[?] y) {{
        y = If(flag) <then_branch = a () => (float[?] p) {{ p = Concat<axis=0>({twelve}) }},
                      else_branch = b () => (float[?] q) {{ q = Sum(x, x, x) }}>
    }}"""
    source = build(text)
    result, _ = fitted(source)
    assert_same_answers(
        result, source, *({"x": normal(2), "flag": np.array(f)} for f in (True, False))
    )
    assert widest(result) <= 8
    assert "Sum" not in operators(result)


@pytest.mark.parametrize("free", ["", "batch", "all"])
@pytest.mark.parametrize(
    ("data", "indices", "batch_dims"),
    [
        ((5,), (1,), 0),
        ((4, 5), (3, 2), 0),
        ((4, 5, 6), (2, 3, 1), 0),
        ((3, 4, 5), (3, 2), 1),
        ((3, 4, 5, 2), (3, 6, 1), 1),
        ((3, 2, 4, 5, 6), (3, 2, 7, 2), 2),
        ((2, 1, 3, 4, 5), (2, 1, 3, 2, 2, 2), 3),
        ((3, 4, 5), (3, 0, 1), 1),
    ],
)
def test_gather_nd_becomes_a_flat_gather(
    data: tuple[int, ...], indices: tuple[int, ...], batch_dims: int, free: str
) -> None:
    def declared(shape: tuple[int, ...], letter: str, most: int) -> str:
        count = {"": 0, "batch": batch_dims, "all": most}[free]
        names = [f"{'b' if axis < batch_dims else letter}{axis}" for axis in range(count)]
        return ",".join(names + [str(size) for size in shape[count:]])

    rank = len(indices) - 1 + len(data) - batch_dims - indices[-1]
    result_type = f"float[{','.join('?' * rank)}]" if rank else "float"
    source = build(
        f"(float[{declared(data, 'd', len(data))}] x,"
        f" int64[{declared(indices, 'i', len(indices) - 1)}] at)"
        f" => ({result_type} y) {{ y = GatherND<batch_dims={batch_dims}>(x, at) }}"
    )
    sizes = np.array(data[batch_dims : batch_dims + indices[-1]])
    at = np.random.default_rng(0).integers(-sizes, sizes, indices)
    result, _ = fitted(source)
    assert "GatherND" not in operators(result)
    assert_same_answers(result, source, {"x": normal(*data), "at": at})
    if not free or (free == "batch" and batch_dims < 2):  # Otherwise a stride comes from Shape.
        assert onnxkiln.audit(fitted(source, narrow_inputs=True)[0]).findings == ()


def test_gather_nd_over_more_rows_than_int32_counts_is_declined() -> None:
    source = build("(float[70000,70000] x, int64[3,2] at) => (float[3] y) { y = GatherND(x, at) }")
    result, rewrites = fitted(source)
    assert "GatherND" in operators(result)
    assert any("int32" in (rewrite.reason or "") for rewrite in rewrites)


@pytest.mark.parametrize(
    "body",
    [
        "y = Max(a, b)",
        "y = Min(a, b)",
        "r = Reciprocal(a) y = Max(zero, r)",
        "y = PRelu(a, b)",
        "y = Softplus(a)",
        "p = IsNaN(a) y = Where(p, zero, a)",
        "p = Less(a, b) q = Less(a, zero) r = Or(p, q) y = Where(r, a, b)",
        "p = Less(a, b) q = Less(a, zero) r = Xor(p, q) y = Where(r, a, b)",
        "p = Less(a, b) q = Concat<axis=0>(p, p) r = Slice(q, two, ten) y = Where(r, a, b)",
    ],
)
def test_operators_that_one_build_lacks_are_spelled_out(body: str) -> None:
    constants = {"zero": 0.0, "two": [2], "ten": [10]}
    source = build(f"(float[8] a, float[8] b) => (float[8] y) {{ {body} }}", constants)
    result, _ = fitted(source)
    a = np.float32([np.nan, 1, -1, 100, -100, 0, 2, -3])
    assert_same_answers(result, source, {"a": a, "b": a[::-1].copy()}, tolerance=1e-7)
    assert onnxkiln.audit(source).findings
    assert onnxkiln.audit(result).findings == ()


def test_the_opset_is_lowered_only_if_that_gains_a_kernel() -> None:
    conv = "(float[1,1,4,4] x) => (float[1,1,2,2] y) { y = Conv(x, w) }"
    source = build(conv, {"w": normal(1, 1, 3, 3)}, opset=22, ir_version=10)
    result, _ = fitted(source)
    assert result.opset_import[0].version == 21
    assert onnxkiln.audit(result).findings == ()
    assert_same_answers(result, source, {"x": normal(1, 1, 4, 4)})

    relu = build("(float[2] x) => (float[2] y) { y = Relu(x) }", opset=22, ir_version=10)
    assert fitted(relu)[0].opset_import[0].version == 22


def test_a_pass_can_be_skipped() -> None:
    source = build("(float[2] a, float[2] b) => (float[2] y) { y = Sum(a, b, a) }")
    (made,) = fitted(source)[1]
    assert "Sum" in operators(fitted(source, skip=frozenset({made.name}))[0])


def test_a_limit_that_no_graph_can_meet_is_refused() -> None:
    with pytest.raises(onnxkiln.InputError, match="at least"):
        fitted(build("(float[2] x) => (float[2] y) { y = Relu(x) }"), max_buffers=2)


@pytest.mark.parametrize("name", traps.NAMES)
def test_the_traps_keep_their_answers(name: str) -> None:
    trap = traps.trap(name)
    result, _ = fitted(trap.model)
    for inputs, expected in trap.data:
        assert_close(ort_answer(result, inputs), expected)


@pytest.mark.parametrize("declared", ["H,W", "7,6"])
@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape = [2, 3], strides = [2, 2]",
        "kernel_shape = [3, 2], strides = [3, 3], pads = [1, 1, 1, 1]",
        'kernel_shape = [3, 3], strides = [2, 2], auto_pad = "VALID"',
        'kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER"',
    ],
)
@pytest.mark.parametrize(
    "pool", ["MaxPool <", "AveragePool <", "AveragePool <count_include_pad=1,"]
)
def test_ceil_mode_becomes_padding(pool, window, declared):
    body = f"y = {pool} {window}, ceil_mode = 1> (x)"
    source = build(f"(float[1,2,{declared}] x) => (float[1,2,?,?] y) {{ {body} }}", opset=22)
    result, _ = fitted(source)
    assert onnxkiln.audit(result).findings == ()
    for shape in [(7, 6), (8, 9), (3, 4)][: 3 if "H" in declared else 1]:
        assert_same_answers(result, source, {"x": normal(1, 2, *shape)}, tolerance=1e-6)


def test_a_float16_model_is_said_to_need_its_feature(tmp_path):
    source = build("(float[N,8] x) => (float[N,8] y) { y = MatMul(x, w) }", {"w": normal(8, 8)})
    for fp16, features in [(False, ()), (True, ("shader-f16",))]:
        result = onnxkiln.optimize(source, tmp_path / "web.onnx", target="webgpu", fp16=fp16)
        assert result.webgpu_features == onnxkiln.audit(result.path).features == features


@pytest.mark.parametrize("index", [[0, 3], [1, -4], [-3, 0], [2, -1]])
def test_a_flattened_gather_nd_still_refuses_an_index_beyond_its_axis(index, tmp_path):
    source = build("(float[2,3] x, int64[N,2] at) => (float[N] y) { y = GatherND(x, at) }")
    result = onnxkiln.optimize(source, tmp_path / "web.onnx", target="webgpu")
    assert "flatten_gather_nd" in [rewrite.name for rewrite in result.rewrites]
    with pytest.raises(Exception, match="out of data bounds"):
        ort_answer(result.path, {"x": normal(2, 3), "at": np.array([index])})
