import io

import numpy as np
import pytest

from onnxkiln.base.cpu import resolve_cpu
from onnxkiln.base.formats import Format, FormatPlan
from onnxkiln.compiler.build import compile_model
from onnxkiln.graph.io.read import read_model
from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.native import ALL_CPUS, Native, has_format

pytestmark = pytest.mark.usefixtures("guard_pages")

PRECISIONS = [name for name in ("int8", "int16", "bf16") if has_format(name)]

MIXED = build(
    """(float[N,33,H,W] x) => (float[N,?,19] y) {
        wide = Conv <pads = [1, 1, 1, 1]> (x, window)
        apart = Conv <group = 34> (wide, own)
        thin = Conv <strides = [2, 2]> (apart, point)
        flat = Reshape(thin, rows)
        tokens = Transpose <perm = [0, 2, 1]> (flat)
        scores = MatMul(tokens, flat)
        small = Mul(scores, tenth)
        weights = Softmax(small)
        mixed = MatMul(weights, tokens)
        waves = Sin(mixed)
        dense = MatMul(waves, w)
        y = LayerNormalization(dense, gain)
    }""",
    {
        "window": normal(34, 33, 3, 3) / 20,
        "own": normal(34, 1, 2, 2) / 2,
        "point": normal(21, 34, 1, 1) / 8,
        "rows": np.array([0, 0, -1]),
        "tenth": np.float32(0.1),
        "w": normal(21, 19),
        "gain": normal(19),
    },
)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_lower_precision_is_used_and_stays_close(precision):
    native, feed = Native(MIXED, precision=precision), {"x": normal(2, 33, 9, 8)}
    first = "f32" if precision == "int8" else precision  # It reads the model's input.
    attention = next((name for name in ("bf16", "int16") if name in PRECISIONS), "f32")
    attention = precision if precision == "int16" else attention
    assert list(native.compilation.formats.values()) == [first, precision, attention, precision]
    assert_close(native.run(feed), ort_answer(MIXED, feed), 0.05)
    assert not np.allclose(native.run(feed)["y"], ort_answer(MIXED, feed)["y"], atol=1e-5)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_narrowed_row_does_not_depend_on_its_neighbours(precision):
    native, x = Native(MIXED, precision=precision), normal(2, 33, 9, 8)
    x[1] *= 1000
    np.testing.assert_array_equal(native.run({"x": x})["y"][:1], native.run({"x": x[:1]})["y"])


@pytest.mark.parametrize("format_", [Format.INT8, Format.INT8_BLOCKS])
def test_a_plan_gives_each_layer_its_own_format(format_):
    model, cpu = read_model(MIXED), resolve_cpu("x86-64-v4-bf16")
    first, point, _, _ = Native(MIXED).compilation.formats
    plan = FormatPlan(format_).with_layers([point], Format.F32)
    formats = compile_model(model, io.BytesIO(), cpu=cpu, formats=plan).formats
    assert list(formats.values())[1:] == ["f32", "bf16", format_]
    assert formats[first] == "int8"


@pytest.mark.parametrize("name", ALL_CPUS)
def test_every_template_compiles_for_every_instruction_set(name):
    cpu = resolve_cpu(name)
    formats = FormatPlan(Format.BF16 if has_format("bf16", name) else Format.INT8)
    templates = set()
    for skip in (frozenset(), frozenset(["chains"])):
        model = read_model(MIXED)
        kernels = compile_model(model, io.BytesIO(), cpu=cpu, formats=formats, skip=skip).kernels
        templates |= {kernel.partition("_")[0] for kernel in kernels}
    assert templates >= {"chain", "conv", "depthwise", "matmul", "attention", "reduce", "tile"}
