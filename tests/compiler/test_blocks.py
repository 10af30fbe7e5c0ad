"""Integer products on weights in blocks, and embeddings that share those weights."""

import functools

import numpy as np
import pytest

import onnxkiln
from tests.support.models import assert_close, build, normal, ort_answer, save
from tests.support.native import RUNNABLE_CPUS, Native, agrees, has_format, request
from tests.support.ort_operators import levels, ort_graph

pytestmark = pytest.mark.usefixtures("guard_pages")

# Bits, the block's length, and the kind of zero points.
FORMATS = [(4, 32, None), (4, 128, "packed"), (8, 32, "packed"), (8, 16, None), (2, 16, "float")]


def unpacked(packed, bits):
    numbers = packed[..., None] >> np.arange(0, 8, bits) & 2**bits - 1
    return numbers.reshape(*packed.shape[:-1], -1).astype(np.float64)


def block_product(bits, block, zeros, depth=600, columns=70, level=4):
    """A model with that `accuracy_level`, and its weights as floats."""
    blocks = -(-depth // block)
    constants = {
        "w": levels("uint8", columns, blocks, block * bits // 8),
        # Far below the range of float16, and with no more digits than it has.
        "scales": normal(columns, blocks).astype(np.float16).astype(np.float32) * 2.0**-30,
        "packed": levels("uint8", columns, -(-blocks * bits // 8), seed=1),
        "float": normal(columns, blocks, seed=2) + 2,
    }
    points = {None: 2 ** (bits - 1), "float": constants["float"]}
    points["packed"] = unpacked(constants["packed"], bits)[:, :blocks]
    centred = unpacked(constants["w"], bits) - np.expand_dims(points[zeros], -1)
    weights = (centred * constants["scales"][..., None]).reshape(columns, -1)[:, :depth].T
    constants["zeros"] = constants[zeros or "float"]
    del constants["packed"], constants["float"]
    options = f"K={depth}, N={columns}, bits={bits}, block_size={block}, accuracy_level={level}"
    body = f"y = ms.MatMulNBits <{options}> (x, w, scales {', zeros' if zeros else ''})"
    return ort_graph(f"float[S,{depth}] x", body, constants), weights


def exact_rows(rows, depth=600):
    """Activations that 8-bit blocks hold exactly, with scales that differ from row to row."""
    x = levels("int8", rows, depth, seed=3).clip(-127, 127).astype(np.float32)
    x[:, ::16] = 127
    x[:2] = np.sign(x[:2, 1:2]) * 127  # The largest sums.
    return x * np.float32(2) ** (np.arange(rows, dtype=np.float32) % 9 + 20)[:, None]


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize("form", FORMATS)
def test_integer_sums_are_exact(cpu, form):
    model, weights = block_product(*form)
    native = Native(model, cpu)
    for rows in (0, 1, 5, 277):
        x = exact_rows(rows)
        assert_close(native.run({"x": x}), {"y": (x @ weights).astype(np.float32)}, 2e-6)
    assert native.kernels({"x": x}) == ["quantize", "matmul"]


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
def test_the_largest_bytes_do_not_saturate(cpu):
    constants = {"w": np.full((3, 1, 512), 255, np.uint8), "scales": np.ones(3, np.float32)}
    body = (
        "y = ms.MatMulNBits <K=512, N=3, bits=8, block_size=512, accuracy_level=4> (x, w, scales)"
    )
    x = np.full((2, 512), [[127], [-127]], np.float32)
    y = Native(ort_graph("float[S,512] x", body, constants), cpu).run({"x": x})["y"]
    np.testing.assert_allclose(y, x[:, :3] * 127 * 512, 1e-6)


def test_a_row_depends_on_no_other_row_thread_or_request():
    model, weights = block_product(4, 32, None, columns=1000)
    native, x = Native(model), normal(14, 600)
    x[1], x[2, 7], x[3, 599] = 0, np.nan, np.inf
    whole = native.run({"x": x})["y"]
    together = native.program.run_many([request({"x": row[None]}) for row in x], 2)
    np.testing.assert_array_equal(whole, np.concatenate([answer["y"] for answer in together]))
    np.testing.assert_array_equal(whole[5:], native.run({"x": x[5:]}, threads=1)["y"])
    assert not whole[1].any()
    assert not np.isfinite(whole[2:4]).any()
    wanted = x[4:] @ weights
    assert np.abs(whole[4:] - wanted).max() < 0.01 * np.abs(wanted).max()


@pytest.mark.parametrize("form", [FORMATS[0], FORMATS[2]])
def test_a_lone_row_that_reads_two_panels_at_once_gets_the_same_bits(form):
    """The last panel is partly filled, and the threads' shares end in the middle of pairs."""
    model, weights = block_product(*form, depth=96, columns=2 * 35 * 32 - 3)
    native, x = Native(model), exact_rows(13, depth=96)
    whole = native.run({"x": x})["y"]
    assert_close({"y": whole}, {"y": (x @ weights).astype(np.float32)}, 2e-6)
    for threads in (1, 3):
        np.testing.assert_array_equal(whole[3:4], native.run({"x": x[3:4]}, threads)["y"])
    beside = native.program.run_many([request({"x": x[3:4]}), request({"x": x})], 2)
    np.testing.assert_array_equal(whole[3:4], beside[0]["y"])


def test_a_four_bit_weight_takes_about_four_and_a_half_bits():
    model, weights = block_product(4, 32, None, depth=1024, columns=512)
    assert Native(model).compilation.weight_bytes * 8 / weights.size < 4.55


IDS = {"ids": np.array([[0, 2047, 33, -2], [64, 5, 1000, 17]])}


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("level", "zeros"), [(4, ""), (4, ", zeros"), (0, ", zeros")])
def test_a_packed_table_that_is_also_the_last_product_is_stored_once(cpu, level, zeros):
    w = levels("uint8", 2048, 3, 16)
    model = ort_graph(
        "int64[B,S] ids",
        f"""y = ms.GatherBlockQuantized <block_size=32> (table, ids, scales {zeros})
            y1 = ms.MatMulNBits <K=96, N=2048, block_size=32, accuracy_level={level}>
                (y, w, scales {zeros})""",
        {"w": w, "table": w.reshape(2048, 48), "scales": normal(2048, 3)}
        | {"zeros": levels("uint8", 2048, 2, seed=1)},
    )
    native = agrees(model, IDS, cpu=cpu, tolerance=0.01 if level else 1e-5)
    assert_close({"y": native.run(IDS)["y"]}, {"y": ort_answer(model, IDS)["y"]}, 5e-4)
    assert native.compilation.weight_bytes < 1.5 * w.size


def language_model(table, head, middle="Tanh"):
    return build(
        f"""(int64[B,S] ids) => (float[B,S,2048] logits) {{
            x = Gather(table, ids) y = {middle}(x) logits = MatMul(y, head)
        }}""",
        {"table": table, "head": np.ascontiguousarray(head.T)},
    )


@pytest.mark.parametrize(
    ("precision", "share", "tolerance"),
    [("f32", 1, 1e-5), ("int8", 0.35, 0.03)] + [("int16", 0.57, 3e-4)] * has_format("int16"),
)
def test_a_float_table_that_is_also_the_last_product_is_stored_once(precision, share, tolerance):
    table = normal(2048, 88)
    native = Native(model := language_model(table, table), precision=precision)
    assert_close(native.run(IDS), ort_answer(model, IDS), tolerance)
    assert native.compilation.weight_bytes <= share * table.nbytes


def test_a_table_that_differs_in_one_element_is_kept():
    table, head = normal(2048, 88), normal(2048, 88)
    table[1000, 3] += 1
    assert agrees(language_model(table, head), IDS).compilation.weight_bytes == 2 * table.nbytes


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
def test_int8_keeps_the_small_activations_of_a_language_model_beside_outliers(cpu, tmp_path):
    table, head = normal(2048, 88), normal(2048, 88, seed=1)
    table[:, 5], head[:, :32] = 1000, 0
    model = language_model(table, head, "Identity")
    with onnxkiln.load(
        save(model, tmp_path), target="native", precision="int8", cpu=cpu
    ) as session:
        assert session.report.precision == "int8"
        assert_close(session.run(IDS), ort_answer(model, IDS), 0.04)


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
def test_one_row_of_floats_gets_the_answer_that_it_gets_among_others(cpu):
    model, _ = block_product(4, 32, "packed", depth=416, level=0)
    native, x = Native(model, cpu), normal(3, 416)
    np.testing.assert_array_equal(native.run({"x": x[:1]})["y"], native.run({"x": x})["y"][:1])


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("lengths", [(1, 3, 2, 1, 3), (1, 0, 1), (2, 50), (3,) * 64, (1,) * 65])
def test_requests_in_lockstep_keep_their_own_rows_and_epilogues(level, lengths):
    native = residual_product(level)
    feeds = [{"x": normal(n, 64, seed=seed)} for seed, n in enumerate(lengths)]
    for feed, answer in zip(feeds, native.program.run_many([*map(request, feeds)], 2), strict=True):
        np.testing.assert_array_equal(answer["y"], native.run(feed)["y"])


@functools.cache
def residual_product(level):
    body = f"""h = ms.MatMulNBits <K=64, N=64, block_size=32, accuracy_level={level}> (x, w, scales)
        y = Add(h, x)"""
    constants = {"w": levels("uint8", 64, 2, 16), "scales": normal(64, 2)}
    return Native(ort_graph("float[S,64] x", body, constants))
