import pytest

from onnxkiln.base.errors import UnsupportedError
from tests.support.models import normal
from tests.support.native import Native, agrees
from tests.support.operators import SIZES, feed
from tests.support.ort_operators import ort_graph

pytestmark = pytest.mark.usefixtures("guard_pages")

ROWS = "float[N,M,21] x, float[N,M,21] skip"
CONSTANTS = {
    "g": normal(21),
    "b": normal(21, seed=1),
    "c": normal(21, seed=2),
    "w": normal(21, 21),
    "filters": normal(21, 21, 3),
}


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (ROWS, "y = ms.Gelu(x) y1 = ms.BiasGelu(x, b) y2 = ms.FastGelu(x, b)"),
        (ROWS, "y = ms.QuickGelu(x) y1 = ms.QuickGelu <alpha=1.0> (x) y2 = ms.FastGelu(x)"),
        (ROWS, "y, y1 = SimplifiedLayerNormalization <epsilon=0.1> (x, g)"),
        (ROWS, 'y, "", "", y1 = ms.SkipLayerNormalization(x, skip, g, b, c)'),
        ("float[N,M,21] x, float[M,21] skip", "y = ms.SkipLayerNormalization(x, skip, g)"),
        (ROWS, 'y, "", "", y1 = ms.SkipSimplifiedLayerNormalization <epsilon=0.1> (x, skip, g, c)'),
        (ROWS, "y = ms.FusedMatMul <transB=1, alpha=0.5> (x, skip)"),
        (ROWS, "y = ms.FusedMatMul <transA=1, transBatchA=1, transBatchB=1> (x, skip)"),
        (
            "float[N,21] x",
            """y = ms.FusedGemm <transB=1, activation="LeakyRelu", activation_alpha=0.2> (x, w, b)
               y1 = ms.FusedGemm <activation="Relu"> (x, w)""",
        ),
        (
            "float[N,21,M] x",
            """y = ms.FusedConv <pads=[1, 1], activation="Clip", activation_params=[-9.0, 20.0]>
                (x, filters, b, x)""",
        ),
    ],
)
def test_fused_operators_agree_with_ort(inputs, body):
    model = ort_graph(inputs, body, CONSTANTS)
    agrees(model, *(feed(model, sizes) for sizes in SIZES))


def test_embed_layer_normalization():
    model = ort_graph(
        "int32[N,M] tokens, int32[N,M] segments, int32[N,M] mask",
        "y, y1, y2 = ms.EmbedLayerNormalization(tokens, segments, w, places, kinds, g, b, mask)",
        CONSTANTS | {"places": normal(40, 21), "kinds": normal(2, 21, seed=3)},
    )
    limits = {"tokens": 21, "segments": 2, "mask": 2}
    agrees(model, *({k: x % limits[k] for k, x in feed(model, n).items()} for n in SIZES))


def test_an_unknown_fused_activation_is_refused():
    model = ort_graph("float[N,21] x", 'y = ms.FusedGemm <activation="Odd"> (x, w)', CONSTANTS)
    with pytest.raises(UnsupportedError, match="activation 'Odd'"):
        Native(model)
