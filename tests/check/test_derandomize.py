import numpy as np
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from onnxkiln.check.derandomize import derandomized, random_nodes
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from tests.support.models import build

X = np.full((40, 50), 0.25, np.float32)


def noise(body, *, gives="float", opset=17, constants=None):
    """The derandomized model's output, on which two independent engines must agree to the bit."""
    text = f"(float[M,N] x) => ({gives}[A,B] y) {{ {body} }}"
    source = read_model(build(text, constants, opset=opset))
    fixed = derandomized(source)
    assert random_nodes(source) and not random_nodes(fixed)
    y = Reference(fixed).run({"x": X})["y"]
    np.testing.assert_array_equal(ReferenceEvaluator(ir.to_proto(fixed)).run(None, {"x": X})[0], y)
    return y


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike <mean = 5.0, scale = 2.0> (x)", 5, 2),
        ("y = RandomNormal <shape = [40, 50]> ()", 0, 1),
        ("y = RandomUniformLike <low = 2.0, high = 4.0, dtype = 1> (x)", 3, 3**-0.5),
        ("y = RandomUniform <shape = [40, 50], seed = 1.0> ()", 0.5, 12**-0.5),
        ("y = Bernoulli(x)", 0.25, 3**0.5 / 4),
    ],
)
def test_noise_keeps_its_distribution(body, mean, deviation):
    y = noise(body)
    assert y.shape == X.shape
    assert y.mean() == pytest.approx(mean, abs=0.15 * deviation)
    assert y.std() == pytest.approx(deviation, rel=0.1)


def test_two_nodes_draw_different_noise():
    assert noise("a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b)").std() > 1


def test_classes_are_drawn_from_the_logits():
    y = noise("y = Multinomial <sample_size = 3> (x)", gives="int32")
    assert y.shape == (40, 3) and y.max() < 50 and len(np.unique(y)) > 10


def test_dropout_in_training_drops_nothing():
    y = noise("y = Dropout(x, half, yes)", constants={"half": 0.5, "yes": True})
    np.testing.assert_array_equal(y, X)


def test_an_opset_without_range_is_derandomized_too():
    assert noise("y = RandomNormalLike(x)", opset=9).shape == X.shape


def test_noise_inside_a_branch_is_fixed():
    body = """y = If(yes) <
        then_branch = noisy () => (float[M,N] a) { a = RandomNormalLike(x) },
        else_branch = quiet () => (float[M,N] b) { b = Identity(x) }
    >"""
    assert noise(body, constants={"yes": True}).std() > 0.5
