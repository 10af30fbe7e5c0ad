import ml_dtypes
import numpy as np
import pytest

from onnxkiln.base.errors import ModelError
from onnxkiln.base.options import Options
from onnxkiln.check.baseline import Baseline
from onnxkiln.graph.io.read import read_model
from onnxkiln.targets.job import Job
from onnxkiln.targets.native import prepare
from tests.support.models import assert_close, normal, ort_answer, save
from tests.support.native import ALL_CPUS, RUNNABLE_CPUS, Native, agrees
from tests.support.ort_operators import levels, ort_graph

pytestmark = pytest.mark.usefixtures("guard_pages")


def n_bits(bits, inputs, depth=80, **changes):
    """Three blocks of 32 weights for each of 19 columns."""
    constants = {
        "w": levels("uint8", 19, 3, 4 * bits),
        "scales": normal(19, 3),
        "packed_zeros": levels("uint8", 19, -(-3 * bits // 8), seed=1),
        "float_zeros": normal(19, 3, seed=2) + 5,
        "groups": (np.arange(96, dtype=np.int32) * 7) % 3,
        "bias": normal(19, seed=3),
    }
    body = f"y = ms.MatMulNBits <K={depth}, N=19, bits={bits}, block_size=32> (x, {inputs})"
    return ort_graph(f"float[B,S,{depth}] x", body, constants | changes)


@pytest.mark.parametrize(
    ("bits", "depth", "inputs"),
    [
        (4, 96, "w, scales"),
        (4, 80, "w, scales, packed_zeros, , bias"),
        (4, 80, "w, scales, float_zeros"),
        (4, 96, "w, scales, float_zeros, groups"),
        (2, 96, "w, scales, packed_zeros"),
        (2, 80, "w, scales"),
        (8, 80, "w, scales, packed_zeros"),
        (8, 96, "w, scales, , , bias"),
    ],
)
def test_a_product_with_packed_weights_is_one_kernel(bits, depth, inputs):
    given = {"x": normal(2, 7, depth)}
    assert len(agrees(n_bits(bits, inputs, depth), given).kernels(given)) == 1


def deep_product(bits, block, depth=600, columns=130):
    blocks = -(-depth // block)
    options = f"K={depth}, N={columns}, bits={bits}, block_size={block}"
    constants = {
        "w": levels("uint8", columns, blocks, block * bits // 8),
        "scales": normal(columns, blocks),
        "zeros": levels("uint8", columns, -(-blocks * bits // 8), seed=1),
    }
    body = f"y = ms.MatMulNBits <{options}> (x, w, scales, zeros)"
    return ort_graph(f"float[S,{depth}] x", body, constants)


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("bits", "block"), [(2, 16), (4, 32), (4, 256), (8, 128)])
def test_packed_weights_are_dequantized_a_few_blocks_at_a_time(cpu, bits, block):
    agrees(deep_product(bits, block), *({"x": normal(n, 600)} for n in (1, 0, 7, 300)), cpu=cpu)


@pytest.mark.parametrize("cpu", ALL_CPUS)
def test_packed_weights_stay_small(cpu, tmp_path):
    source = save(deep_product(4, 32, depth=1024, columns=1024), tmp_path)
    (folder := tmp_path / "built").mkdir()
    prepare(Job(source, Options(cpu=cpu), lambda _: None), folder)
    assert sum(file.stat().st_size for file in folder.iterdir()) < 1024 * 1024


def test_packed_zero_points_still_count_beside_g_idx():
    """ORT ignores them there, so the answer is that of the same blocks without g_idx."""
    given, in_order = {"x": normal(2, 7, 80)}, np.arange(80, dtype=np.int32) // 32
    source = n_bits(4, "w, scales, packed_zeros, groups", groups=in_order)
    native = Native(source)
    assert Baseline(read_model(source), samples=[given]).judge(native.run).status == "passed"
    assert_close(native.run(given), ort_answer(n_bits(4, "w, scales, packed_zeros"), given))


def test_packed_weights_may_be_an_input():
    model = ort_graph(
        "float[S,64] x, uint8[5,2,16] w, float[10] scales",
        "y = ms.MatMulNBits <K=64, N=5, block_size=32> (x, w, scales)",
    )
    agrees(model, {"x": normal(3, 64), "w": levels("uint8", 5, 2, 16), "scales": normal(10)})


def test_too_few_scales_are_an_error():
    with pytest.raises(ModelError, match="38 elements"):
        Native(n_bits(4, "w, scales", scales=normal(19, 2)))


def nibbles(dtype, *shape, seed=0):
    return (levels("uint8", *shape, seed=seed) % 16 + ml_dtypes.iinfo(dtype).min * 1.0).astype(
        dtype
    )


@pytest.mark.parametrize("zeros", ["", ", zeros"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_rows_of_a_packed_table(bits, zeros):
    model = ort_graph(
        "int64[B,S] ids",
        f"y = ms.GatherBlockQuantized <bits={bits}, block_size=16> (table, ids, scales {zeros})",
        {
            "table": levels("uint8", 5000, 6 * bits),
            "scales": normal(5000, 3),
            "zeros": levels("uint8", 5000, -(-3 * bits // 8), seed=1),
        },
    )
    native = agrees(model, {"ids": np.array([[0, 4999, -2], [17, 5000, 3]])})
    assert native.compilation.weight_bytes < 5000 * 48 * 2


@pytest.mark.parametrize(("dtype", "axis"), [(ml_dtypes.int4, 0), (ml_dtypes.uint4, 1)])
def test_slices_of_a_table_of_four_bit_integers(dtype, axis):
    model = ort_graph(
        "int32[S] ids",
        f"y = ms.GatherBlockQuantized <gather_axis={axis}, block_size=16> (w, ids, scales, zeros)",
        {"w": nibbles(dtype, 33, 41), "scales": normal(33, 3), "zeros": nibbles(dtype, 33, 3)},
        opset=21,
    )
    agrees(model, {"ids": np.array([32, 0, -1, 17], np.int32)})


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
def test_four_bit_weights_under_dequantize_linear(dtype):
    model = ort_graph(
        "float[S,41] x",
        "full = DequantizeLinear <axis=0, block_size=16> (w, scales, zeros) y = MatMul(x, full)",
        {"w": nibbles(dtype, 41, 33), "scales": normal(3, 33), "zeros": nibbles(dtype, 3, 33)},
        opset=21,
    )
    given = {"x": normal(5, 41)}
    assert len(agrees(model, given).kernels(given)) == 1


def test_activations_round_to_four_bits():
    model = ort_graph(
        "float[S] x",
        "q = QuantizeLinear(x, scale, zero) y = DequantizeLinear(q, scale, zero)",
        {"scale": 0.1, "zero": np.array(0, ml_dtypes.int4)},
        opset=21,
    )
    rounded = Native(model).run({"x": np.float32([-2, -0.26, 0.04, 0.33, 2])})["y"]
    np.testing.assert_allclose(rounded, [-0.8, -0.3, 0, 0.3, 0.7], 1e-6)
