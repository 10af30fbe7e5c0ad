import numpy as np
import pytest

from tests.support.models import build, normal
from tests.support.native import RUNNABLE_CPUS, Native, agrees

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


MASKED = "scaled = Mul(products, half) scores = Add(scaled, mask) weights = Softmax(scores)"


@pytest.mark.parametrize("cpu", RUNNABLE_CPUS)
@pytest.mark.parametrize(("features", "outputs"), [(32, 32), (5, 19)])
def test_attention_is_one_kernel_at_any_length(cpu, features, outputs):
    sizes = [(1, 1, 1), (2, 17, 97), (1, 150, 15), (1, 33, 200)]
    feeds = [operands(*n, features, outputs) | {"mask": normal(n[0], 1, 1, n[2])} for n in sizes]
    native = agrees(attention(features, outputs, "B,1,1,K", MASKED), *feeds, cpu=cpu)
    assert native.kernels(feeds[0]) == ["attention"]


def test_a_mask_may_hide_whole_blocks_of_keys_and_whole_queries():
    mask = np.triu(np.full((120, 250), -np.inf, np.float32), 5)[:, ::-1].copy()
    mask[3], mask[4] = -np.inf, np.finfo(np.float32).min
    agrees(attention(8, 8, "Q,K", MASKED), operands(2, 120, 250) | {"mask": mask})


def test_a_mask_with_sizes_of_its_own_broadcasts_or_not():
    shapes = [(2, 1, 9, 20), (1, 2, 1, 20), (1, 1, 9, 1)]
    feeds = [operands(2, 9, 20) | {"mask": normal(*shape)} for shape in shapes]
    assert "attention" in agrees(attention(8, 8, "?,?,?,?", MASKED), *feeds).kernels(feeds[0])


def test_any_elementwise_work_on_the_scores_is_fused():
    middle = """capped = Tanh(products) both = Mul(capped, products)
        scores = Sub(both, mask) weights = Softmax(scores)"""
    feed = operands(2, 20, 31) | {"mask": normal(31)}
    assert agrees(attention(8, 8, "K", middle), feed).kernels(feed) == ["attention"]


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
