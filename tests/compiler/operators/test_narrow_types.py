"""bfloat16 and the types of 8 bits and fewer, against ml_dtypes on every value that they have."""

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest

import onnxkiln
from onnxkiln.compiler.lowering.narrow import WIDE
from tests.support.models import build, normal
from tests.support.native import Native

TYPES = [ir.DataType.from_numpy(dtype) for dtype in WIDE]
FLOATS = [kind for kind in TYPES if not kind.is_integer() and kind != ir.DataType.FLOAT8E8M0]


def model(signature, body, constants=None):
    return build(f"{signature} {{ {body} }}", constants, opset=28, ir_version=13)


def every_value(kind):
    return np.arange(2**kind.bitwidth).astype(f"u{kind.numpy().itemsize}").view(kind.numpy())


def assert_same(got, want):
    assert got.dtype == want.dtype
    got, want = got.astype(np.float32), want.astype(np.float32)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[got == 0]))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("kind", TYPES, ids=str)
def test_every_value_is_read_and_written(kind):
    name, x = kind.name.lower(), every_value(kind)
    body = "wide = Cast <to = 1> (x) y = Transpose(x)"
    source = model(f"({name}[N,2] x) => (float[N,2] wide, {name}[2,N] y)", body)
    got = Native(source).run({"x": x.reshape(-1, 2)})
    assert_same(got["wide"].ravel(), x.astype(np.float32))
    assert_same(got["y"].T.ravel(), x)


@pytest.mark.filterwarnings("ignore:invalid value", "ignore:overflow")
@pytest.mark.parametrize("kind", FLOATS, ids=str)
def test_casts_round_to_the_nearest_and_ties_to_even(kind):
    values = every_value(kind).astype(np.float32)
    values = np.unique(values[np.isfinite(values)])
    ties = values[:-1] / 2 + values[1:] / 2
    beside = [np.nextafter(ties, np.float32(end)) for end in (np.inf, -np.inf)]
    x = np.concatenate([values, ties, *beside, values * 1.2, [np.inf, -np.inf, -0.0]], dtype="f4")
    name, to = kind.name.lower(), int(kind)
    body = f"y = Cast <to = {to}, saturate = 0> (x) z = Cast <to = {to}> (x)"
    got = Native(model(f"(float[N] x) => ({name}[N] y, {name}[N] z)", body)).run({"x": x})
    limited = x if kind.bitwidth == 16 else np.clip(x, values[0], values[-1])
    assert_same(got["y"], x.astype(kind.numpy()))
    assert_same(got["z"], limited.astype(kind.numpy()))


@pytest.mark.parametrize("kind", ["int4", "uint4", "int2", "float8_e4m3fn", "float4_e2m1fn"])
def test_the_type_of_a_stored_zero_point_limits_the_levels(kind):
    dtype, x = np.dtype(getattr(ml_dtypes, kind)), normal(50) * 400
    body = "q = QuantizeLinear(x, scale, zero) t = Transpose(q) y = DequantizeLinear(t, scale)"
    source = model(
        "(float[N] x) => (float[N] y)", body, {"scale": 0.5, "zero": np.zeros((), dtype)}
    )
    limits = ml_dtypes.finfo(dtype) if "float" in kind else ml_dtypes.iinfo(dtype)
    levels = np.clip(x * 2 if "float" in kind else np.rint(x * 2), limits.min, limits.max)
    assert_same(Native(source).run({"x": x})["y"], levels.astype(dtype).astype(np.float32) / 2)


def test_a_bfloat16_model_is_loaded_checked_and_run():
    x, w = (normal(*shape).astype(ml_dtypes.bfloat16) for shape in ((3, 32), (32, 8)))
    signature = "(bfloat16[N,32] x) => (bfloat16[N,8] y)"
    source = build(f"{signature} {{ m = MatMul(x, w) y = Relu(m) }}", {"w": w})
    want = np.maximum(x.astype(np.float32) @ w.astype(np.float32), 0)
    with onnxkiln.load(source, target="native") as session:
        buffer = np.empty((3, 8), ml_dtypes.bfloat16)
        for got in (session.run({"x": x})["y"], session.run({"x": x}, out={"y": buffer})["y"]):
            assert got.dtype == ml_dtypes.bfloat16
            np.testing.assert_allclose(got.astype(np.float32), want, rtol=2**-8)
        assert session.report.check.status == "passed"


@pytest.mark.parametrize("name", ["bfloat16", "float8e4m3fn", "int4"])
def test_narrow_inputs_outputs_and_casts_are_checked(name):
    signature = f"({name}[N,4] x) => ({name}[N,4] y, float[N,4] z)"
    to = int(ir.DataType[name.upper()])
    body = f"""a = Cast <to = 1> (x) h = Mul(a, half) r = Floor(h) y = Cast <to = {to}> (r)
        z = Cast <to = 1> (y)"""
    source = build(f"{signature} {{ {body} }}", {"half": 0.5}, opset=21, ir_version=10)
    assert onnxkiln.prepare(source, target="native").check.status == "passed"
