"""On x86 without VNNI, ONNX Runtime saturates sums of uint8 × int8 products. That is no excuse to
refuse a model, or to blame an exact engine."""

import numpy as np
import pytest

import onnxkiln
from onnxkiln.check.reference import Reference
from onnxkiln.check.saturation import with_unsigned_weights
from onnxkiln.graph.io.read import read_model
from tests.support.models import assert_close, normal
from tests.support.native import Native
from tests.support.ort_operators import levels, ort_graph

CONSTANTS = {
    "w": levels("int8", 40, 24),
    "filters": levels("int8", 24, 40, 1, 1),
    "gates": levels("int8", 1, 40, 40),
    "memory": levels("int8", 1, 10, 40),
    "ws": (1 + abs(normal(24))) / 500,
    "wz": np.zeros(24, np.int8),
    "lstm_step": np.float32([0.002]),
    "lstm_zero": np.int8([0]),
    "xs": 0.03,
    "xz": np.uint8(120),
    "sz": np.int8(-8),
    "ys": 0.3,
    "bias": normal(24),
}
PRODUCTS = [
    ("uint8", (7, 40), "MatMulInteger(x, w)"),
    ("uint8", (7, 40), "MatMulInteger(x, w, xz, wz)"),
    ("int8", (7, 40), "MatMulInteger(x, w, sz)"),
    ("uint8", (7, 40), "QLinearMatMul(x, xs, xz, w, ws, wz, ys, xz)"),
    ("uint8", (1, 40, 3, 3), "QLinearConv(x, xs, xz, filters, ws, wz, ys, xz)"),
    ("int8", (1, 40, 3, 3), "QLinearConv(x, xs, sz, filters, ws, wz, ys, sz)"),
    ("uint8", (1, 40, 3, 3), "ConvInteger(x, filters, xz)"),
    ("uint8", (7, 40), "ms.QGemm(x, xs, xz, w, ws, wz)"),
    ("uint8", (7, 40), "ms.MatMulIntegerToFloat(x, w, xs, ws)"),
    ("uint8", (2, 7, 40), "ms.QAttention <num_heads=2> (x, w, bias, xs, ws, , xz)"),
    ("float", (7, 40), "ms.DynamicQuantizeMatMul(x, w, ws)"),
    (
        "float",
        (3, 2, 40),
        """ms.DynamicQuantizeLSTM <hidden_size=10>
            (x, gates, memory, , , , , , lstm_step, lstm_zero, lstm_step, lstm_zero)""",
    ),
]


@pytest.mark.parametrize(("dtype", "shape", "call"), PRODUCTS)
def test_unsigned_weights_give_the_exact_product(dtype, shape, call):
    model = ort_graph(f"{dtype}{list(shape)} x", f"y = {call}", CONSTANTS)
    given = {"x": normal(*shape) if dtype == "float" else levels(dtype, *shape)}
    answer = Reference(with_unsigned_weights(read_model(model))).run(given)
    assert_close(answer, Native(model).run(given), 3e-2 if "LSTM" in call else 1e-5)


LARGEST = {
    "w": np.full((64, 8), 127, np.int8),
    "step": 0.01,
    "zero": np.uint8(0),
    "middle": np.int8(0),
    "coarse": 1.0,
}
BRIGHT = {"x": np.full((3, 64), 2.55, np.float32)}


def test_an_exact_product_passes_the_check():
    body = """q = QuantizeLinear(x, step, zero) sums = MatMulInteger(q, w) y = Cast <to=1> (sums)"""
    model = ort_graph("float[N,64] x", body, LARGEST)
    with onnxkiln.load(model, target="native", samples=[BRIGHT]) as session:
        assert session.report.check.status == "passed"
        assert (session.run(BRIGHT)["y"] == 64 * 255 * 127).all()


@pytest.mark.parametrize("cpu", [None, "x86-64-v3"])
def test_the_ort_target_does_not_fuse_qdq_nodes_where_that_saturates(cpu):
    body = """q = QuantizeLinear(x, step, zero) a = DequantizeLinear(q, step, zero)
        b = DequantizeLinear(w, step, middle) c = MatMul(a, b)
        r = QuantizeLinear(c, coarse, zero) y = DequantizeLinear(r, coarse, zero)"""
    model = ort_graph("float[N,64] x", body, LARGEST)
    with onnxkiln.load(model, target="ort", samples=[BRIGHT], cpu=cpu) as session:
        assert (session.run(BRIGHT)["y"] == round(64 * 2.55 * 1.27)).all()
