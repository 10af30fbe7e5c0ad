"""Weights that are quantized, or that 16 bits hold exactly, stay narrow in float32 products."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.models import build, normal
from tests.support.native import RUNNABLE_CPUS, agrees

pytestmark = pytest.mark.usefixtures("guard_pages")

DEPTH, COLUMNS = 256, 320
ROWS = [{"x": normal(rows, DEPTH)} for rows in (1, 5, 70, 0)]


def layer(weights, constants, rows="N"):
    signature = f"(float[{rows},{DEPTH}] x) => (float[{rows},{COLUMNS}] y)"
    return build(
        f"{signature} {{ {weights} y = MatMul(x, w) }}", constants, opset=21, ir_version=10
    )


def bits_a_weight(native):
    return native.compilation.weight_bytes * 8 / (DEPTH * COLUMNS)


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
def test_float16_weights_are_stored_as_they_are(cpu):
    model = layer("w = Cast <to = 1> (half)", {"half": normal(DEPTH, COLUMNS).astype(np.float16)})
    assert 16 <= bits_a_weight(agrees(model, *ROWS, cpu=cpu)) < 17


def test_one_weight_that_16_bits_cannot_hold_keeps_float32():
    weights = normal(DEPTH, COLUMNS).astype(np.float16).astype(np.float32)
    weights[7, 9] = 2.0**17
    assert bits_a_weight(agrees(layer("", {"w": weights}), *ROWS)) >= 32


def test_weights_that_many_rows_share_are_widened():
    model = layer(
        "w = Cast <to = 1> (half)", {"half": normal(DEPTH, COLUMNS).astype(np.float16)}, rows=70
    )
    assert bits_a_weight(agrees(model, ROWS[2])) >= 32


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_tied_embeddings_trained_in_16_bits_are_stored_once_in_16_bits(cpu, dtype):
    table = normal(COLUMNS, DEPTH).astype(dtype).astype(np.float32)
    table[0, 0] = 2.0**-40 if dtype != np.float16 else 0
    model = build(
        f"""(int64[N] ids) => (float[N,{DEPTH}] x, float[N,{COLUMNS}] logits) {{
            x = Gather(table, ids) w = Transpose(table) logits = MatMul(x, w)
        }}""",
        {"table": table},
    )
    native = agrees(model, {"ids": np.array([0, 319, 7])}, cpu=cpu)
    assert bits_a_weight(native) < 17
    np.testing.assert_array_equal(native.run({"ids": np.arange(COLUMNS)})["x"], table)


@pytest.mark.parametrize(
    ("dtype", "parameters", "attributes", "bits"),
    [
        (np.int8, (COLUMNS,), "axis = 1", 8),
        (np.uint8, (), "axis = 1", 8),
        (ml_dtypes.int4, (DEPTH // 32, COLUMNS), "axis = 0, block_size = 32", 4),
        (np.int8, (DEPTH,), "axis = 0", 32),
    ],
)
def test_quantized_weights_stay_packed_unless_they_vary_by_row(dtype, parameters, attributes, bits):
    rng, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    levels, zeros = (
        np.asarray(rng.integers(limits.min, limits.max + 1, shape)).astype(dtype)
        for shape in ((DEPTH, COLUMNS), parameters)
    )
    scales = np.asarray(rng.uniform(0.01, 0.02, parameters), np.float32)
    model = layer(
        f"w = DequantizeLinear <{attributes}> (levels, scales, zeros)",
        {"levels": levels, "scales": scales, "zeros": zeros},
    )
    assert bits <= bits_a_weight(agrees(model, *ROWS)) < bits + 2
