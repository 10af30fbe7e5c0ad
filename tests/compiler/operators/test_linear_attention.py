"""The operators of hybrid decoders such as Qwen3.5, against ONNX Runtime."""

import numpy as np
import pytest

from tests.support.models import normal
from tests.support.native import agrees
from tests.support.ort_operators import ort_graph, rotary_tables

pytestmark = pytest.mark.usefixtures("guard_pages")


@pytest.mark.parametrize(
    ("rule", "query_heads", "key_heads", "heads", "width", "decays", "rates"),
    [
        ("gated_delta", 2, 2, 4, 64, 1, 4),
        ("gated_delta", 4, 2, 2, 41, 12, 1),
        ("delta", 2, 2, 2, 5, 1, 2),
        ("gated", 2, 4, 4, 16, 12, 1),
        ("linear", 1, 1, 1, 8, 1, 1),
    ],
)
def test_linear_attention(rule, query_heads, key_heads, heads, width, decays, rates):
    depth = 12
    sizes = {"q": query_heads * depth, "k": key_heads * depth, "v": heads * width}
    sizes |= {"decay": heads * decays, "beta": rates}
    inputs = ", ".join(f"float[B,S,{size}] {name}" for name, size in sizes.items())
    attributes = f'q_num_heads = {query_heads}, kv_num_heads = {heads}, update_rule = "{rule}"'
    node = f"y0, y1 = ms.LinearAttention<{attributes}>(q, k, v, past, decay, beta)"
    model = ort_graph(f"{inputs}, float[B,{heads},{depth},{width}] past", node)

    def feed(batch, length):
        drawn = {n: normal(batch, length, size, seed=size) / 4 for n, size in sizes.items()}
        drawn |= {"decay": -np.abs(drawn["decay"]), "beta": np.abs(drawn["beta"])}
        return drawn | {"past": normal(batch, heads, depth, width)}

    agrees(model, feed(1, 1), feed(2, 19))


def test_the_gates():
    body = """y0, y1 = ms.LinearAttentionGate(x, bias, factor, z)
        y2 = ms.GatedRMSNorm<epsilon = 0.01>(x, gain, z)
        y3 = ms.GatedRMSNorm<activation = "sigmoid">(x, gain, z)
        y4 = ms.GatedAdd(x, z, gate)"""
    constants = {"bias": normal(12), "factor": normal(12, seed=1), "gain": normal(4)}
    model = ort_graph("float[B,S,12] x, float[B,S,12] z, float[B,S,1] gate", body, constants)
    agrees(model, {"x": normal(2, 3, 12), "z": normal(2, 3, 12, seed=1), "gate": normal(2, 3, 1)})


@pytest.mark.parametrize(
    "attributes",
    ["mrope_layout = 0", "mrope_layout = 1, scale = 1.5", "mrope_layout = 1, interleaved = 1"],
)
def test_multimodal_rotary_embedding(attributes):
    attributes += ", mrope_section = [4, 3, 1], num_heads = 2, rotary_embedding_dim = 16"
    node = f"y0 = ms.MRotaryEmbedding<{attributes}>(x, places, cos, sin)"
    model = ort_graph("float[B,S,48] x, int64[3,B,S] places", node, rotary_tables(8))
    places = np.random.default_rng(0).integers(0, 256, (3, 2, 5))
    agrees(model, {"x": normal(2, 5, 48), "places": places})
