import numpy as np
import pytest

import onnxkiln
from tests.support.models import build, normal, save


def network(activation="Relu", *, takes="float[N,4] x"):
    text = f"""({takes}) => (float[N,4] y, float[N,4] other) {{
        other = Neg(x)
        product = MatMul(x, w)
        [gate] active = {activation}(product)
        y = Add(active, x)
    }}"""
    return build(text, {"w": normal(4, 4)})


def test_equal_models_pass():
    result = onnxkiln.verify(network(), network().SerializeToString())
    assert result and result.passed and result.first_divergence is None
    assert {name: each.error for name, each in result.outputs.items()} == {"y": 0, "other": 0}


def test_names_the_first_tensor_that_diverges():
    result = onnxkiln.verify(network(), network("Tanh"))
    assert not result and result.check.status == "failed"
    assert result.outputs["y"].error > 0.1 and result.outputs["other"].error == 0
    first = result.first_divergence
    assert (first.tensor, first.node, first.op_type) == ("active", "gate", "Relu")


def test_a_difference_that_no_failing_output_depends_on_is_not_blamed():
    def model(early, late):
        body = f"unused = {early}(x)  z = Mul(unused, zero)  y = {late}(x)"
        return build(f"(float[4] x) => (float[4] z, float[4] y) {{ {body} }}", {"zero": 0.0})

    assert onnxkiln.verify(model("Sin", "Sin"), model("Cos", "Cos")).first_divergence.tensor == "y"


def test_given_samples_and_tolerance_decide():
    first, second = (
        build(f"(float[2] x) => (float[2] y) {{ y = {op}(x) }}") for op in ("Relu", "Abs")
    )
    assert onnxkiln.verify(first, second, samples={"x": np.float32([1, 2])})
    assert not onnxkiln.verify(first, second, samples={"x": np.float32([-1, 2])})
    assert onnxkiln.verify(first, second, samples={"x": np.float32([-1, 2])}, tolerance=0.5)


def test_inputs_suit_a_second_model_with_pinned_shapes_or_narrowed_inputs():
    assert onnxkiln.verify(network(), network(takes="float[7,4] x"))
    wide, narrow = (
        build(f"({kind}[N] i) => (float[N] y) {{ y = Gather(table, i) }}", {"table": normal(9)})
        for kind in ("int64", "int32")
    )
    assert onnxkiln.verify(wide, narrow)


def test_models_with_other_inputs_or_outputs_fail_with_the_reason():
    first = build("(float[2] x) => (float[2] y) { y = Neg(x) }")
    renamed = build("(float[2] x) => (float[2] z) { z = Neg(x) }")
    assert '"y" is missing' in onnxkiln.verify(first, renamed).check.reason
    renamed = build("(float[2] pixels) => (float[2] y) { y = Neg(pixels) }")
    assert "pixels" in onnxkiln.verify(first, renamed).check.reason


def test_float16_overflow_shows():
    wide = build("(float[2] x) => (float[2] y) { square = Mul(x, x)  y = Sqrt(square) }")
    half = build("""(float[2] x) => (float[2] y) {
        h = Cast <to = 10> (x)  square = Mul(h, h)  root = Sqrt(square)  y = Cast <to = 1> (root)
    }""")
    assert onnxkiln.verify(wide, half, samples={"x": np.float32([1.1, 90.1])})
    result = onnxkiln.verify(wide, half, samples={"x": np.float32([1, 900])})
    assert not result and result.first_divergence.tensor == "square"


def test_random_models_get_equal_noise_whatever_their_nodes_are_called():
    def noisy(name, op="Add"):
        body = f"[{name}] z = RandomNormalLike(x)  y = {op}(x, z)"
        return build(f"(float[N,4] x) => (float[N,4] y) {{ {body} }}")

    assert onnxkiln.verify(noisy("a"), noisy("a"))
    assert onnxkiln.verify(noisy("a"), noisy("b"))
    assert not onnxkiln.verify(noisy("a"), noisy("a", "Sub"))


def test_one_model_on_two_targets():
    assert onnxkiln.verify(network(), targets=("ort", "native")).passed


@pytest.mark.slow
def test_finds_the_divergence_on_a_target_and_in_a_kiln_file(tmp_path):
    onnxkiln.prepare(save(network("Tanh"), tmp_path), tmp_path / "tanh.kiln", target="native")
    assert onnxkiln.verify(tmp_path / "model.onnx", tmp_path / "tanh.kiln")
    assert onnxkiln.verify(network(), tmp_path / "tanh.kiln").first_divergence.tensor == "active"


@pytest.mark.parametrize(
    "options",
    [{"targets": "gpu"}, {"targets": ["ort"] * 3}, {"targets": "reference", "precision": "bf16"}],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(onnxkiln.InputError):
        onnxkiln.verify(network(), **options)


def test_merged_inputs_are_fed_by_their_members_on_either_side(tmp_path):
    model = build("(float[N,2] a, float[N,2] b) => (float[N,2] y) { y = Sub(a, b) }")
    merged = tmp_path / "merged.onnx"
    onnxkiln.optimize(model, merged, merge_inputs=True, shapes={"a": (5, 2)})
    assert onnxkiln.verify(model, merged)
    assert onnxkiln.verify(merged, model)
    assert onnxkiln.verify(merged, model, samples={"a": normal(5, 2), "b": normal(5, 2, seed=1)})


def test_a_classifiers_probabilities_are_compared():
    def classifier(sharpness):
        text = """(float[N,2] x) => (int64[N,1] label, seq(map(int64, float)) chances) {
            label = ArgMax <axis = 1> (x)  logits = Mul(x, sharpness)  p = Softmax(logits)
            chances = ai.onnx.ml.ZipMap <classlabels_int64s = [0, 1]> (p)
        }"""
        return build(text, {"sharpness": sharpness}, domains={"ai.onnx.ml": 1})

    assert onnxkiln.verify(classifier(1.0), classifier(1.0)).outputs["chances"].error == 0
    result = onnxkiln.verify(classifier(1.0), classifier(2.0))
    assert not result and result.first_divergence.tensor == "logits"


def test_sequences_are_generated_and_compared():
    def appending(op):
        text = f"""(seq(float[N,2]) items, float[N,2] x) => (seq(float[N,2]) more) {{
            y = {op}(x)  more = SequenceInsert(items, y)
        }}"""
        return build(text)

    assert onnxkiln.verify(appending("Neg"), appending("Neg"))
    assert not onnxkiln.verify(appending("Neg"), appending("Abs"))
