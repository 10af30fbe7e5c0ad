"""What a session tells about a model does not depend on the target that runs it."""

import numpy as np
import onnxruntime
import pytest

import onnxkiln
from tests.support.models import build, normal
from tests.support.sessions import TARGETS

FUSED = """(float[N,4,5,8] x) => (float[N,4,5,8] y) {
    [convolve] c = Conv(x, filters)
    [batch_norm] h = BatchNormalization(c, scale, scale, scale, scale)
    [mean] m = ReduceMean <axes = [-1]> (h)
    [centre] d = Sub(h, m)
    [square] p = Mul(d, d)
    [variance] v = ReduceMean <axes = [-1]> (p)
    [steady] e = Add(v, epsilon)
    [root] s = Sqrt(e)
    [divide] n = Div(d, s)
    [squash] y = Tanh(n)
}"""


@pytest.mark.parametrize("target", TARGETS)
def test_a_profile_names_every_source_node_of_a_fusion(target):
    scale = np.arange(1, 5, dtype=np.float32)
    model = build(FUSED, {"filters": normal(4, 4, 1, 1), "scale": scale, "epsilon": 1e-5})
    with onnxkiln.load(model, target=target) as session:
        profile = session.profile({"x": normal(2, 4, 5, 8)}, runs=1)
    nodes = {timing.name: set(timing.nodes) for timing in profile.operators}
    assert {"convolve", "batch_norm"} <= nodes["Conv"]
    assert {"mean", "centre", "variance", "root", "divide"} <= nodes["LayerNormalization"]
    assert set().union(*nodes.values()) >= {node.name for node in model.graph.node}


@pytest.mark.parametrize("target", TARGETS)
def test_outputs_keep_their_repeats_and_the_names_of_their_axes(target):
    model = build("""(float[N] x) => (float[N] y, float[N] y, int64[1,found] places) {
        y = Neg(x)
        places = NonZero(x)
    }""")
    inputs = {"x": np.array([1, 0, 2], np.float32)}
    ours = onnxkiln.InferenceSession(model.SerializeToString(), target=target)
    theirs = onnxruntime.InferenceSession(model.SerializeToString())
    described = [[(o.name, o.shape) for o in each.get_outputs()] for each in (ours, theirs)]
    assert described[0] == described[1]
    np.testing.assert_equal(ours.run(None, inputs), theirs.run(None, inputs))


def test_a_refused_input_does_not_hide_the_unsupported_operators():
    model = build("(float[] x) => (float[] y) { y = com.microsoft.Inverse(x) }")
    with pytest.raises(onnxkiln.UnsupportedError, match=r"rank.*Inverse"):
        onnxkiln.load(model, target="native")
