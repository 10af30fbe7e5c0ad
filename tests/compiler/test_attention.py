import numpy as np
import pytest

from tests.support.models import assert_close, build, normal, ort_answer
from tests.support.native import RUNNABLE_CPUS, Native, agrees, has_format

pytestmark = pytest.mark.usefixtures("guard_pages")

HEADS = "float[B,2,Q,{0}] q, float[B,2,K,{0}] k, float[B,2,K,{1}] v"


def attention(features, outputs, mask_shape, middle, results="float[B,2,Q,?] y"):
    return build(
        f"""({HEADS.format(features, outputs)}, float[{mask_shape}] mask) => ({results}) {{
            keys = Transpose <perm = [0, 1, 3, 2]> (k)
            products = MatMul(q, keys)
            {middle}
            y = MatMul(weights, v)
        }}""",
        {"half": np.float32(0.5)},
    )


def operands(batch, queries, keys, features=8, outputs=8):
    return {
        "q": normal(batch, 2, queries, features),
        "k": normal(batch, 2, keys, features, seed=1),
        "v": normal(batch, 2, keys, outputs, seed=2),
    }


# A run with few queries does its work in the first of these, and any other in the second.
FUSED = ["decode", "attention"]
MASKED = "scaled = Mul(products, half) scores = Add(scaled, mask) weights = Softmax(scores)"


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("features", "outputs"), [(32, 32), (5, 19)])
def test_attention_is_fused_at_any_length(cpu, features, outputs):
    sizes = [(1, 1, 1), (2, 17, 97), (1, 150, 15), (1, 33, 200)]
    feeds = [operands(*n, features, outputs) | {"mask": normal(n[0], 1, 1, n[2])} for n in sizes]
    native = agrees(attention(features, outputs, "B,1,1,K", MASKED), *feeds, cpu=cpu)
    assert native.kernels(feeds[0]) == FUSED


def test_a_mask_may_hide_whole_blocks_of_keys_and_whole_queries():
    mask = np.triu(np.full((120, 250), -np.inf, np.float32), 5)[:, ::-1].copy()
    mask[3], mask[4] = -np.inf, np.finfo(np.float32).min
    agrees(attention(8, 8, "Q,K", MASKED), operands(2, 120, 250) | {"mask": mask})


def test_a_mask_with_sizes_of_its_own_broadcasts_or_not():
    shapes = [(2, 1, 9, 20), (1, 2, 1, 20), (1, 1, 9, 1)]
    feeds = [operands(2, 9, 20) | {"mask": normal(*shape)} for shape in shapes]
    assert "attention" in agrees(attention(8, 8, "?,?,?,?", MASKED), *feeds).kernels(feeds[0])


def test_a_bias_plus_a_mask_for_each_window_is_read_without_gathers():
    model = build(
        """(float[B,2,13,8] q, float[B,2,8,13] k, float[B,2,13,8] v, float[B,1,13,13] mask)
            => (float[B,2,13,8] y) {
            products = MatMul(q, k) both = Add(bias, mask) scores = Add(products, both)
            weights = Softmax(scores) y = MatMul(weights, v)
        }""",
        {"bias": normal(1, 2, 13, 13, seed=3)},
    )
    feed = operands(3, 13, 13) | {"k": normal(3, 2, 8, 13), "mask": normal(3, 1, 13, 13, seed=4)}
    kernels = agrees(model, feed).compilation.kernels
    (text,) = (text for name, text in kernels.items() if name.startswith("attention"))
    assert "masked.gather" not in text


def test_any_elementwise_work_on_the_scores_is_fused():
    middle = """capped = Tanh(products) both = Mul(capped, products)
        scores = Sub(both, mask) weights = Softmax(scores)"""
    feed = operands(2, 20, 31) | {"mask": normal(31)}
    assert agrees(attention(8, 8, "K", middle), feed).kernels(feed) == FUSED


def test_the_weights_can_still_be_an_output():
    model = attention(8, 8, "K", MASKED, "float[B,2,Q,8] y, float[B,2,Q,K] weights")
    agrees(model, operands(2, 7, 11) | {"mask": normal(11)})


def test_a_softmax_over_the_queries_is_not_taken_for_attention():
    model = attention(8, 8, "K", MASKED.replace("Softmax", "Softmax <axis = 2>"))
    feed = operands(1, 6, 6) | {"mask": normal(6)}
    assert "attention" not in agrees(model, feed).kernels(feed)


def test_no_keys_give_zeros():
    result = Native(attention(8, 8, "K", MASKED)).run(operands(1, 3, 0) | {"mask": normal(0)})
    np.testing.assert_array_equal(result["y"], np.zeros((1, 2, 3, 8)))


def grouped(heads, shared, features, stored="float"):
    """Keys and values of the type `stored`, with each head repeated for its group."""
    repeat = """{0}32 = Cast <to = 1> ({0}) {0}5 = Unsqueeze({0}32, two)
        {0}6 = Expand({0}5, copies) {0}7 = Reshape({0}6, heads)"""
    return build(
        f"""(float[B,{heads},Q,{features}] q, {stored}[B,{shared},K,{features}] k,
             {stored}[B,{shared},K,{features}] v, float[Q,K] mask) => (float[B,?,Q,?] y) {{
            batch = Shape <end = 1> (q) rest = Shape <start = 2> (k)
            heads = Concat <axis = 0> (batch, count, rest)
            {repeat.format("k")} {repeat.format("v")}
            keys = Transpose <perm = [0, 1, 3, 2]> (k7)
            products = MatMul(q, keys) {MASKED} y = MatMul(weights, v7)
        }}""",
        {"half": 0.5, "two": [2], "count": [heads], "copies": [1, 1, heads // shared, 1, 1]},
    )


def grouped_operands(heads, shared, features, queries, keys, dtype=np.float32):
    causal = np.triu(np.full((queries, keys), -np.inf, np.float32), keys - queries + 1)
    k, v = (normal(2, shared, keys, features, seed=n).astype(dtype) for n in (1, 2))
    return {"q": normal(2, heads, queries, features), "k": k, "v": v, "mask": causal}


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(
    ("sizes", "stored"), [((6, 2, 64), "float16"), ((10, 1, 21), "float16"), ((8, 2, 136), "float")]
)
def test_grouped_heads_read_keys_and_values_where_they_lie(cpu, sizes, stored):
    dtype = np.float16 if stored == "float16" else np.float32
    lengths = [(1, 1), (1, 128), (1, 301), (2, 129), (8, 260), (9, 9), (70, 300)]
    feeds = [grouped_operands(*sizes, *length, dtype) for length in lengths]
    native = agrees(grouped(*sizes, stored), *feeds, cpu=cpu)
    assert native.kernels(feeds[0]) == ["decode", "map", "attention"]  # One copy: the mask.
    alone, shared = (native.run(feeds[2], threads)["y"] for threads in (1, 2))
    np.testing.assert_array_equal(alone, shared)


@pytest.mark.parametrize("sizes", [(6, 2, 20), (7, 1, 16)])
def test_one_query_gets_the_bits_that_it_gets_among_others(sizes):
    """Only a chunk in the middle has values so large that it must be done again."""
    feeds = [grouped_operands(*sizes, 3, keys) for keys in (3, 17, 96, 97, 333)]
    feeds[-1]["v"][0, 0, 100:110] = 1e37
    native = agrees(grouped(*sizes), *feeds)
    for feed in feeds:
        last = feed | {"q": feed["q"][:, :, -1:], "mask": feed["mask"][-1:]}
        for threads in (1, 3):
            alone = native.run(last, threads)["y"]
            np.testing.assert_array_equal(alone, native.run(feed)["y"][:, :, -1:])


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_one_query_may_see_no_key_of_a_chunk_or_none_at_all(hidden):
    mask = np.zeros((3, 300), np.float32)
    mask[0, :256], mask[1], mask[2, 100:] = hidden, hidden, hidden
    agrees(attention(8, 8, "Q,K", MASKED), operands(1, 3, 300) | {"mask": mask})


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_keys_that_a_mask_hides_from_every_query_count_for_nothing(hidden):
    feed = operands(1, 40, 300)
    feed["mask"] = np.where(np.arange(300) < 110, 0, hidden).astype(np.float32)
    feed["v"][:, :, 110:] = 1e30
    agrees(attention(8, 8, "K", MASKED), feed)


def test_a_finite_penalty_does_not_hide_a_key_that_outweighs_it():
    feed = operands(1, 40, 300) | {"mask": np.float32(np.arange(300) > 99) * np.float32(-1000)}
    feed["k"][:, :, 250] *= 2000
    agrees(attention(8, 8, "K", MASKED), feed, tolerance=1e-3)


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min])
def test_keys_on_both_sides_of_a_window_count_for_nothing(hidden):
    distances = np.abs(np.arange(700) - np.arange(700)[:, None])
    mask = np.where(distances <= 20, 0, hidden).astype(np.float32)
    agrees(attention(8, 8, "Q,K", MASKED), operands(1, 700, 700) | {"mask": mask})


def self_attention(features, outputs):
    model = attention(features, outputs, "Q,Q", MASKED)
    for value in model.graph.input[1:3]:
        value.type.tensor_type.shape.dim[2].dim_param = "Q"
    return model


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("features", "outputs"), [(64, 64), (5, 19), (200, 8)])
def test_self_attention_in_int16_is_close_and_ignores_masked_keys(cpu, features, outputs):
    model = self_attention(features, outputs)
    native = Native(model, cpu, "int16")
    assert bool(native.narrowed) == has_format("int16")
    for length in (1, 17, 150):
        causal = np.triu(np.full((length, length), -np.inf, np.float32), 1)
        feed = operands(2, length, length, features, outputs) | {"mask": causal}
        assert_close(answer := native.run(feed), ort_answer(model, feed), 1e-3)
    feed["k"][:, :, 99:] *= 1000
    feed["v"][:, :, 99:] *= 1000
    np.testing.assert_array_equal(native.run(feed)["y"][:, :, :99], answer["y"][:, :, :99])
    feed["q"][0, 0, 3, 0] = feed["k"][1, 1, 120, 2] = np.nan
    assert (np.isnan(native.run(feed)["y"]) == np.isnan(ort_answer(model, feed)["y"])).all()


@pytest.fixture(scope="module")
def in_int16():
    model = self_attention(32, 20)
    return model, Native(model, precision="int16")


@pytest.mark.parametrize("hidden", [-np.inf, np.finfo(np.float32).min, -1e4])
def test_in_int16_no_masked_key_changes_a_bit_wherever_it_lies(in_int16, hidden):
    (model, native), is_hidden = in_int16, np.arange(201) % 7 == 3
    is_hidden[:99] = is_hidden[-4:] = True
    mask = np.tile(np.where(is_hidden, hidden, 0).astype(np.float32), (201, 1))
    feed = operands(1, 201, 201, 32, 20) | {"mask": mask}
    assert_close(answer := native.run(feed), ort_answer(model, feed), 1e-3)
    feed["k"][:, :, is_hidden] *= 30
    feed["v"][:, :, is_hidden] *= 1e20
    np.testing.assert_array_equal(native.run(feed, threads=1)["y"], answer["y"])


@pytest.mark.parametrize("size", [0, 1e-30, 1, 3e36])
def test_in_int16_equal_weights_and_values_do_not_overflow_a_sum(in_int16, size):
    feed = operands(1, 100, 100, 32, 20) | {"mask": np.zeros((100, 100), np.float32)}
    feed["q"][:], feed["v"][0, 0], feed["v"][0, 1] = 0, size, -size
    np.testing.assert_allclose(in_int16[1].run(feed)["y"], feed["v"], rtol=1e-3)


def test_in_int16_values_that_are_not_finite_give_what_float32_gives(in_int16):
    model, native = in_int16
    causal = np.triu(np.full((120, 120), -np.inf, np.float32), 1)
    feed = operands(1, 120, 120, 32, 20) | {"mask": causal}
    v = feed["v"][0, 0]
    v[0, 1], v[0, 2], v[101, 2], v[50, 3], v[119, 4] = np.inf, -np.inf, np.inf, np.nan, np.inf
    expected = ort_answer(model, feed)["y"]
    assert np.isinf(expected).any() and np.isnan(expected).any()
    np.testing.assert_allclose(native.run(feed)["y"], expected, atol=0.01)


@pytest.mark.parametrize(("features", "outputs"), [(64, 64), (48, 19), (5, 16)])
def test_attention_in_bf16_stays_close(features, outputs):
    has_bf16 = has_format("bf16")
    model = attention(features, outputs, "Q,K", MASKED)
    native = Native(model, precision="bf16")
    assert bool(native.narrowed) == has_bf16
    for queries, keys in [(9, 1), (17, 97), (150, 200)]:
        causal = np.triu(np.full((queries, keys), -np.inf, np.float32), keys // 2 + 1)
        feed = operands(2, queries, keys, features, outputs) | {"mask": causal}
        assert_close(native.run(feed), ort_answer(model, feed), 0.03)
