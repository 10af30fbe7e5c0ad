import numpy as np
import pytest

from onnxkiln.check.reference import Reference
from onnxkiln.check.saturation import with_unsigned_weights
from onnxkiln.graph.io.read import read_model
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.native import INTEGER_TILE, RUNNABLE_CPUS, Native, agrees

pytestmark = pytest.mark.usefixtures("guard_pages")


def levels(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("left", "right"), [("uint8", "int8"), ("int8", "uint8")])
def test_integer_products_are_exact_with_or_without_dot_instructions(cpu, left, right):
    weights, zeros = levels(right, 131, 37), levels(right, 37, seed=1)
    weights[:, 0] = np.iinfo(right).max
    model = build(
        f"({left}[N,131] x, {left}[N] z) => (int32[N,37] y) {{ y = MatMulInteger(x, w, z, wz) }}",
        {"w": weights, "wz": zeros},
    )
    x, z = levels(left, 9, 131, seed=2), levels(left, 9, seed=3)
    x[0] = np.iinfo(left).max
    expected = (x.astype(int) - z[:, None]) @ (weights.astype(int) - zeros)
    np.testing.assert_array_equal(Native(model, cpu).run({"x": x, "z": z})["y"], expected)


@pytest.mark.parametrize(
    ("shape", "group"), [((6, 5, 3, 3), 1), ((4, 1, 3, 3), 4), ((8, 3, 1, 1), 2)]
)
def test_integer_convolutions_pad_with_the_zero_point(shape, group):
    channels = shape[1] * group
    model = build(
        f"""(uint8[N,{channels},H,W] x, uint8 z) => (int32[N,?,?,?] y) {{
            y = ConvInteger <pads = [1, 0, 2, 1], group = {group}> (x, w, z, wz)
        }}""",
        {"w": levels("uint8", *shape), "wz": np.uint8(7)},
    )
    agrees(model, {"x": levels("uint8", 2, channels, 7, 9), "z": np.array(200, np.uint8)})


def test_dynamic_quantization_agrees():
    model = build(
        """(float[B,N,40] x) => (float[B,N,24] y) {
            q, step, zero = DynamicQuantizeLinear(x)
            sums = MatMulInteger(q, w, zero)
            real = Cast <to = 1> (sums)
            y = Mul(real, step)
        }""",
        {"w": levels("int8", 40, 24)},
    )
    inputs = [normal(2, 9, 40), abs(normal(1, 1, 40)), np.zeros((1, 2, 40), np.float32)]
    native, exact = Native(model), Reference(with_unsigned_weights(read_model(model)))
    for x in inputs:
        assert_close(native.run({"x": x}), exact.run({"x": x}), 1e-5)


def test_a_convolution_between_dequantizations_runs_on_integers():
    model = build(
        """(float[N,16,H,W] x) => (float[N,6,H,W] y) {
            q = QuantizeLinear(x, step, zero)
            d = DequantizeLinear(q, step, zero)
            w = DequantizeLinear <axis = 0> (levels, steps)
            y = Conv <pads = [1, 1, 1, 1]> (d, w)
        }""",
        {
            "step": np.float32(0.03),
            "zero": np.int8(-5),
            "levels": levels("int8", 6, 16, 3, 3),
            "steps": abs(normal(6)),
        },
    )
    native = agrees(model, {"x": normal(2, 16, 5, 6)})
    assert any(name.startswith(INTEGER_TILE) for name in native.compilation.kernels)


def quantized_layers(dtype, layers):
    """Each of `layers` is a line that reads `x`, and gets a quantization after it."""
    lines = ["q0 = QuantizeLinear(x, step, zero) x0 = DequantizeLinear(q0, step, zero)"]
    lines += [
        f"{name} = DequantizeLinear({name}8, fine, none)" for name in ("stem", "own", "point")
    ]
    for n, layer in enumerate(layers, 1):
        lines.append(f"r{n} = {layer.replace('(x', f'(x{n - 1}')}")
        lines.append(f"q{n} = QuantizeLinear(r{n}, step, zero)")
        lines.append(f"x{n} = DequantizeLinear(q{n}, step, zero)")
    weights = {"stem8": (32, 3, 3, 3), "own8": (32, 1, 3, 3), "point8": (32, 32, 1, 1)}
    return build(
        f"""(float[N,3,H,W] x) => (float[N,?,?,?] y) {{
            {" ".join(lines)} y = Identity(x{len(layers)})
        }}""",
        {name: levels("int8", *shape) for name, shape in weights.items()}
        | {"step": 0.04, "fine": 0.002, "none": np.int8(0), "zero": np.array(70, dtype)},
    )


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(
    "layer",
    [
        "Conv <group = 32, pads = [1, 1, 1, 1]> (x, own)",
        "MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (x)",
        "AveragePool <kernel_shape = [3, 3]> (x)",
        "Add(x, x1)",
        "Concat <axis = 2> (x, x1)",
    ],
)
def test_layers_between_quantizations_are_within_a_level(cpu, dtype, layer):
    stem = "Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, stem)"
    model = quantized_layers(dtype, [stem, "Conv(x, point)", layer, "Conv(x, point)"])
    inputs = {"x": normal(2, 3, 21, 18)}
    off = np.abs(Native(model, cpu).run(inputs)["y"] - ort_answer(model, inputs)["y"]) / 0.04
    assert off.max() < 1.5 and off.mean() < 0.05  # Exact ties may round either way.
