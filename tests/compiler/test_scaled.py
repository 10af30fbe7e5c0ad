"""Products in int16 and int8, whose rows and weights have a scale for each group."""

import io

import numpy as np
import pytest

from onnxkiln.base.cpu import host_cpu, resolve_cpu
from onnxkiln.base.formats import Format, FormatPlan, Precision
from onnxkiln.compiler.build import compile_and_open, compile_model
from onnxkiln.compiler.llvm.isa import isa_for
from onnxkiln.compiler.llvm.microkernels.dense import Microkernel
from onnxkiln.compiler.llvm.microkernels.tile import tile_shapes
from onnxkiln.compiler.tensor.expr import INT8, INT16, INT32, UINT8
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.graph.io.read import read_model
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.native import RUNNABLE_CPUS, Native, has_format, request

pytestmark = pytest.mark.usefixtures("guard_pages")

ERRORS = {"int16": 3e-4, "int8": 2e-2}
PRECISIONS = [name for name in ERRORS if has_format(name)]
only_on_x86 = pytest.mark.skipif(host_cpu().is_arm, reason="int16 is for x86")


def matmul(weights):
    depth, columns = weights.shape
    text = f"(float[N,{depth}] x) => (float[N,{columns}] y) {{ y = MatMul(x, w) }}"
    return build(text, {"w": weights.astype(np.float32)})


def conv(weights, attributes="pads = [1, 1, 1, 1]", groups=1):
    channels = weights.shape[1] * groups
    head = f"(float[N,{channels},H,W] x) => (float[N,?,?,?] y)"
    return build(f"{head} {{ y = Conv <{attributes}, group = {groups}> (x, w) }}", {"w": weights})


def narrowed(model, precision, cpu=None):
    native = Native(model, cpu, precision)
    assert set(native.compilation.formats.values()) == {precision}
    return native


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("depth", "columns"), [(37, 19), (384, 70), (9000, 16)])
def test_a_product_is_close_and_each_row_has_its_own_answer(cpu, precision, depth, columns):
    model, x = matmul(normal(depth, columns)), normal(23, depth, seed=1)
    native = narrowed(model, precision, cpu)
    answer = native.run({"x": x})
    assert_close(answer, ort_answer(model, {"x": x}), ERRORS[precision])
    x[1:] *= 1000
    np.testing.assert_array_equal(native.run({"x": x}, threads=1)["y"][0], answer["y"][0])
    np.testing.assert_array_equal(native.run({"x": x[:1]})["y"][0], answer["y"][0])
    assert native.run({"x": x[:0]})["y"].shape == (0, columns)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    ("attributes", "groups"),
    [("pads = [1, 0, 2, 1], strides = [2, 1]", 1), ("dilations = [2, 1]", 2)],
)
def test_a_convolution_is_close_in_faint_and_in_bright_parts(precision, attributes, groups):
    model, x = conv(normal(24, 40, 3, 2), attributes, groups), normal(2, 40 * groups, 9, 12)
    x[..., 6:] *= 1e6
    actual, expected = narrowed(model, precision).run({"x": x}), ort_answer(model, {"x": x})
    assert_close(actual, expected, ERRORS[precision])
    assert_close({"y": actual["y"][..., :4]}, {"y": expected["y"][..., :4]}, ERRORS[precision])


def emulated_dot(bits, is_signed):
    """What vpdpwssd or vpdpbusd computes, in plain 32-bit arithmetic."""

    def step(total, left, right):
        for shift in range(0, 32, bits):
            a = (left << shift) >> (32 - bits)
            total = total + (a if is_signed else a & 255) * ((right << shift) >> (32 - bits))
        return total

    return step


@only_on_x86
@pytest.mark.parametrize("precision", ERRORS)
def test_the_layout_for_avx_512_with_vnni_gives_the_same_answers(monkeypatch, precision):
    """Few machines can run those instructions, so their 16 lanes and unsigned rows are emulated."""
    model, feed = conv(normal(40, 96, 2, 2)), {"x": normal(1, 96, 3, 4)}
    expected = narrowed(model, precision, "x86-64-v3").run(feed)
    cpu = resolve_cpu("x86-64-v3")._replace(name="emulated")
    isa, shapes = isa_for(cpu), tile_shapes(2, 2, 2)
    entries = [
        Microkernel(
            "vpdpwssd", Operands.INT16, shapes, INT16, INT16, INT32, emulated_dot(16, True)
        ),
        Microkernel("vpdpbusd", Operands.INT8, shapes, UINT8, INT8, INT32, emulated_dot(8, False)),
    ]
    monkeypatch.setitem(vars(isa), "_table", (*entries, *isa.microkernels()))
    monkeypatch.setattr(isa, "lanes", 16)
    program, compilation = compile_and_open(read_model(model), cpu, Precision(precision))
    assert any(name.startswith("tile_vpdp") for name in compilation.kernels)
    assert_close(program.run(request(feed), 2), expected, ERRORS[precision] / 2)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_no_input_overflows_a_sum(precision):
    """A row that equals a column gives the largest sum that their norms allow."""
    weights = normal(256, 16)
    weights[:, 0], weights[:, 1], weights[:, 2] = 1, -1, np.sign(weights[:, 2])
    weights[:, 3] = np.arange(256) < 2
    native = narrowed(matmul(weights), precision)
    for size in (1e-32, 1e-20, 1e-15, 1, 1e18, 1e25, 1e35):
        x = weights.T * np.float32(size)
        assert_close(native.run({"x": x}), {"y": x @ weights}, ERRORS[precision])
    assert not native.run({"x": 0 * weights.T})["y"].any()


@only_on_x86
def test_most_weights_that_were_trained_in_bfloat16_are_not_rounded():
    weights = (normal(128, 64).view(np.uint32) & 0xFFFF0000).view(np.float32)
    stored = narrowed(matmul(weights), "int16").run({"x": np.eye(128, dtype=np.float32)})["y"]
    assert np.isclose(stored, weights, rtol=1e-6, atol=0).mean() > 0.9


@only_on_x86
def test_nan_and_infinity_give_what_float32_gives():
    weights, x = normal(300, 40), normal(8, 300, seed=1)
    weights[7, :3] = 0, 1e-20, -1e-20
    x[1, 5], x[2, 7], x[3, [7, 8]] = np.nan, np.inf, (np.inf, -np.inf)
    x[4, [1, 2, 3, 299]], x[5, [9, 10]] = -np.inf, (np.inf, np.nan)
    assert_like_float32(matmul(weights), x)


@only_on_x86
def test_a_pixel_that_is_not_finite_reaches_only_its_windows():
    x = normal(2, 32, 8, 8)
    x[0, 3, 1, 1], x[0, 4, 5, 5], x[0, 9, 5, 6] = np.nan, np.inf, -np.inf
    assert_like_float32(conv(normal(16, 32, 3, 3)), x)


def assert_like_float32(model, x):
    actual, expected = narrowed(model, "int16").run({"x": x})["y"], ort_answer(model, {"x": x})["y"]
    assert np.isnan(expected).any() and np.isinf(expected).any()
    np.testing.assert_allclose(actual, expected, atol=0.02)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_weights_that_are_not_finite_stay_in_float32(precision):
    weights = normal(64, 64)
    weights[3, 3] = np.inf
    plan, model = FormatPlan(Format(precision)), read_model(matmul(weights))
    formats = compile_model(model, io.BytesIO(), cpu=host_cpu(), formats=plan).formats
    assert set(formats.values()) == {"f32"}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_outlying_channel_spoils_only_its_group(precision):
    weights, x = normal(512, 32), normal(8, 512, seed=1)
    x[:, 5] *= 1e4
    weights[:128, :16] = 0
    actual = narrowed(matmul(weights), precision).run({"x": x})["y"]
    assert_close({"y": actual[:, :16]}, {"y": (x @ weights)[:, :16]}, ERRORS[precision])


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v3-vnni", "x86-64-v4-vnni"])
@pytest.mark.parametrize(("format_", "share"), [(Format.INT16, 0.51), (Format.INT8, 0.29)])
def test_weights_take_their_share_of_the_memory(name, format_, share):
    weights, cpu = normal(256, 128), resolve_cpu(name)
    model, plan = read_model(matmul(weights)), FormatPlan(format_)
    compilation = compile_model(model, io.BytesIO(), cpu=cpu, formats=plan)
    assert compilation.weight_bytes <= share * weights.nbytes
    assert ("vpdp" in "".join(compilation.kernels.values())) == name.endswith("vnni")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_kernel_that_makes_activations_rounds_them_even_if_others_read_them(precision):
    model = build(
        """(float[B,N,64] x) => (float[B,N,64] y, float[B,N,64] normal) {
            sums = MatMul(x, w)  normal = LayerNormalization(sums, gain)
            early = Sin(normal)  p = MatMul(normal, u)
            h = Erf(p)  q = MatMul(h, v)  both = Add(q, normal)  y = Add(both, early) }""",
        {
            "gain": 1 + normal(64) / 9,
            "w": normal(64, 64),
            "u": normal(64, 128) / 8,
            "v": normal(128, 64, seed=1) / 8,
        },
    )
    native, feed = Native(model, precision=precision), {"x": normal(2, 9, 64, seed=2)}
    assert_close(native.run(feed), ort_answer(model, feed), ERRORS[precision])
    assert native.kernels(feed)[-5:] == ["matmul", "quantize", "matmul", "quantize", "matmul"]
