import numpy as np
import pytest
from onnxruntime import quantization

from tests.support.models import build, normal, ort_answer, save
from tests.support.native import INTEGER_TILE, Native, agrees
from tests.support.ort_operators import levels, ort_graph

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_operators_on_levels_are_within_one_level_of_ort(dtype):
    calls = [
        "QLinearAdd(x, xs, xz, other, os, oz, ys, yz)",
        "QLinearMul(x, xs, xz, other, os, oz, ys, yz)",
        "QLinearWhere(flags, x, xs, xz, other, os, oz, ys, yz)",
        "QLinearConcat <axis=-3> (ys, yz, x, xs, xz, other, os, oz)",
        "QLinearSigmoid(x, xs, xz, unit, least)",
        "QLinearLeakyRelu <alpha=0.3> (x, xs, xz, ys, yz)",
        "QLinearSoftmax <opset=13, axis=1> (x, xs, xz, unit, least)",
        "QLinearSoftmax <opset=11, axis=2> (x, xs, xz, unit, least)",
        "QLinearAveragePool <kernel_shape=[2, 3], pads=[1, 0, 0, 1]> (x, xs, xz, ys, yz)",
        "QLinearAveragePool <kernel_shape=[2, 2], channels_last=1> (x, xs, xz, ys, yz)",
        "QLinearGlobalAveragePool(x, xs, xz, os, yz)",
    ]
    least = np.iinfo(dtype).min
    zeros = {"xz": 120, "oz": 135, "yz": 128, "least": 0}
    model = ort_graph(
        f"{dtype}[N,5,4,6] x, {dtype}[N,5,4,6] other, bool[N,5,4,6] flags",
        "\n".join(f"y{number} = ms.{call}" for number, call in enumerate(calls)),
        {"xs": 0.031, "os": 0.017, "ys": 0.043, "unit": 1 / 256}
        | {name: np.array(least + zero, dtype) for name, zero in zeros.items()},
    )
    given = {name: levels(dtype, 3, 5, 4, 6, seed=n) for n, name in enumerate(["x", "other"])}
    given["flags"] = normal(3, 5, 4, 6) > 0
    actual, expected = Native(model).run(given), ort_answer(model, given)
    for call, got, want in zip(calls, actual.values(), expected.values(), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), call
        assert np.abs(got.astype(int) - want).max() <= 1, call
        assert (got == want).mean() > 0.9, call


WEIGHTS = {
    "w": levels("int8", 40, 24) // 2,
    "flipped": levels("int8", 24, 40) // 2,
    "ws": abs(normal(24)) / 500,
    "wz": np.zeros(24, np.int8),
    "xs": 0.03,
    "xz": np.uint8(120),
    "bias": normal(24),
    "sums": levels("int16", 24).astype(np.int32),
}


@pytest.mark.parametrize(
    ("shape", "call"),
    [
        ((7, 40), "QGemm <transB=1, alpha=0.5> (x, xs, xz, flipped, ws, wz, sums)"),
        ((40, 7), "QGemm <transA=1> (x, xs, xz, w, ws, wz, sums, xs, xz)"),
        ((2, 7, 40), "MatMulIntegerToFloat(x, w, xs, ws, xz, wz, bias)"),
        ((2, 7, 40), "QAttention <num_heads=2> (x, w, bias, xs, ws, , xz, wz)"),
    ],
)
def test_products_of_levels_run_in_integers(shape, call):
    model = ort_graph(f"uint8{list(shape)} x", f"y = ms.{call}", WEIGHTS)
    native = agrees(model, {"x": levels("uint8", *shape)})
    assert any(name.startswith(INTEGER_TILE) for name in native.compilation.kernels)


def test_dynamic_quantize_matmul():
    model = ort_graph("float[N,40] x", "y = ms.DynamicQuantizeMatMul(x, w, ws, wz, bias)", WEIGHTS)
    agrees(model, {"x": normal(9, 40)}, {"x": normal(1, 40)})


@pytest.mark.parametrize("shape", [(2,), (2, 20)])
def test_a_quantized_lstm_is_within_orts_own_rounding(shape):
    model = ort_graph(
        "float[T,B,6] x",
        """y, y1, y2 = ms.DynamicQuantizeLSTM <hidden_size=5, direction="bidirectional">
            (x, w, r, b, , , , , scale, zero, scale, zero)""",
        {
            "w": levels("int8", 2, 6, 20) // 2,
            "r": levels("int8", 2, 5, 20, seed=1) // 2,
            "b": normal(2, 40),
            "scale": (1 + abs(normal(*shape))) / 300,
            "zero": np.zeros(shape, np.int8),
        },
    )
    agrees(model, {"x": normal(7, 2, 6)}, tolerance=2e-2)


def test_quantized_embeddings():
    shapes = {"words": (30, 20), "places": (9, 20), "kinds": (2, 20), "g": (20,), "b": (20,)}
    model = ort_graph(
        "int32[B,S] ids, int32[B,S] flags",
        """y, y1 = ms.QEmbedLayerNormalization(ids, flags, words, places, kinds, g, b, flags,
            xs, step, xs, step, xs, xz, xz, xz, xz, xz)""",
        {name: levels("uint8", *shape) for name, shape in shapes.items()}
        | {"xs": 0.03, "step": 0.01, "xz": np.uint8(120)},
    )
    ids = np.arange(14, dtype=np.int32).reshape(2, 7)
    agrees(model, {"ids": ids, "flags": ids % 2})


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *samples):
        self._left = iter(samples)

    def get_next(self):
        return next(self._left, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_statically_quantized_network_stays_channels_last(form, tmp_path):
    source = build(
        """(float[N,32,12,12] x) => (float[N,10] y) {
            a = Conv <pads=[1, 1, 1, 1]> (x, wide, bias) b = Relu(a) c = Conv(b, point)
            d = Add(b, c) e = Conv(d, point) f = Add(d, e) last = Conv(f, point)
            g = GlobalAveragePool(last) h = Flatten(g) y = Gemm(h, head)
        }""",
        {
            "wide": normal(32, 32, 3, 3) / 17,
            "point": normal(32, 32, 1, 1) / 6,
            "bias": normal(32),
            "head": normal(32, 10),
        },
    )
    given, path = {"x": normal(2, 32, 12, 12)}, tmp_path / "quantized.onnx"
    quantization.quantize_static(
        save(source, tmp_path),
        path,
        Samples(given),
        quantization.QuantFormat[form],
        activation_type=quantization.QuantType.QUInt8,
        reduce_range=True,
    )
    steps = agrees(path, given, tolerance=2e-2).kernels(given)
    first = steps.index("conv")
    assert steps[first : first + 4] == ["conv", "matmul", "matmul", "matmul"]
