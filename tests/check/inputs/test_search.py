"""Generated inputs suit small stand-ins for each family of models, whatever their names."""

import numpy as np
import pytest

from onnxkiln import InputError
from onnxkiln.base.merged import METADATA_KEY, encode_mapping
from onnxkiln.check.inputs.search import generate_inputs
from onnxkiln.graph.io.read import read_model
from tests.support.models import build, normal, ort_answer


def generated(model, **options):
    """Two samples, which ONNX Runtime itself accepts and answers with finite values."""
    samples = generate_inputs(read_model(model), **options)
    assert len(samples) == 2
    for sample in samples:
        assert all(np.isfinite(y).all() for y in ort_answer(model, sample).values())
    return samples


ENCODER = build(
    """(int64[B,L] a, int64[B,L] b, int64[B,L] c) => (float[B,L,4] y, float[B,L] penalty) {
        words = Gather(vocabulary, a)
        kinds = Gather(segments, c)
        y = Add(words, kinds)
        kept = Cast <to = 1> (b)
        hidden = Sub(one, kept)
        penalty = Mul(hidden, low)
    }""",
    {"vocabulary": normal(1000, 4), "segments": normal(2, 4), "one": 1.0, "low": -1e4},
)


def test_tokens_range_over_their_tables_and_masks_hide_a_tail():
    first, second = generated(ENCODER)
    assert first["a"].max() > 500 and len(np.unique(first["a"])) > 20
    assert set(first["c"].flat) == {0, 1}
    assert set(first["b"].flat) == {0, 1}
    assert (np.diff(first["b"]) <= 0).all() and first["b"][:, 0].all()
    assert all(m != n for m, n in zip(first["a"].shape, second["a"].shape, strict=True))


def test_the_same_model_gets_the_same_inputs():
    np.testing.assert_equal(generated(ENCODER), generated(ENCODER))


def test_pinned_and_given_sizes_reach_the_inputs_that_share_them():
    assert {s["c"].shape[1] for s in generated(ENCODER, shapes={"a": (None, 5)})} == {5}
    ids = np.array([[7, 8, 9]])
    for sample in generated(ENCODER, given={"a": ids}):
        assert sample["a"] is ids and sample["b"].shape == (1, 3)
    with pytest.raises(InputError, match="ids"):
        generate_inputs(read_model(ENCODER), shapes={"ids": (1, 2)})


def test_an_image_has_its_channels_and_sides_that_survive_five_halvings():
    model = build(
        """(float[N,C,H,W] x) => (float[N,3,H,W] y) {
            small = Conv <strides = [32, 32]> (x, w)
            large = Resize(small, "", scales)
            y = Add(large, x)
        }""",
        {"w": normal(3, 3, 1, 1), "scales": [1.0, 1.0, 32.0, 32.0]},
    )
    first, second = (sample["x"].shape for sample in generated(model))
    assert first[2] != first[3] and first[2:] != second[2:]


@pytest.mark.parametrize(("patch", "side"), [(14, 518), (8, 40)])
def test_a_vision_transformer_gets_the_side_that_fills_its_positions(patch, side):
    model = build(
        f"""(float[N,C,H,W] x) => (float[N,T,2] y) {{
            patches = Conv <strides = [{patch}, {patch}]> (x, w)
            flat = Reshape(patches, target)
            tokens = Transpose <perm = [0, 2, 1]> (flat)
            y = Add(tokens, positions)
        }}""",
        {
            "w": normal(2, 3, patch, patch),
            "target": [0, 2, -1],
            "positions": normal(1, (side // patch) ** 2, 2),
        },
    )
    assert [sample["x"].shape[2:] for sample in generated(model)] == [(side, side)] * 2


def test_a_speech_encoder_gets_the_length_that_fills_its_positions():
    model = build(
        """(float[N,F,T] x) => (float[N,1500,2] y) {
            halved = Conv <strides = [2], pads = [1, 1]> (x, w)
            frames = Transpose <perm = [0, 2, 1]> (halved)
            y = Add(frames, positions)
        }""",
        {"w": normal(2, 80, 3), "positions": normal(1500, 2)},
    )
    assert generated(model)[0]["x"].shape[1:] == (80, 3000)


def test_a_waveform_is_made_long_enough_for_its_window():
    model = build(
        "(float[N,T] x) => (float[N,1,F] y) { wide = Unsqueeze(x, one)  y = Conv(wide, w) }",
        {"one": [1], "w": normal(1, 1, 3000)},
    )
    assert all(sample["x"].shape[1] >= 3000 for sample in generated(model))


@pytest.mark.parametrize("total", ["total", '"past + 1"'])
def test_a_decoders_mask_covers_its_past_and_its_new_tokens(total):
    model = build(
        f"""(int64[B,L] a, int64[B,{total}] b, float[B,1,past,4] c) => (float[B,1,T,4] y) {{
            words = Gather(vocabulary, a)
            new = Unsqueeze(words, one)
            present = Concat <axis = 2> (c, new)
            keep = Cast <to = 9> (b)
            wide = Unsqueeze(keep, axes)
            y = Where(wide, present, zero)
        }}""",
        {"vocabulary": normal(50, 4), "one": [1], "axes": [1, 3], "zero": 0.0},
    )
    samples = generated(model)
    for sample in samples:
        assert sample["b"].shape[1] == sample["a"].shape[1] + sample["c"].shape[2]
        assert sample["a"].shape[1] > 1
    assert sorted(sample["c"].shape[2] > 0 for sample in samples) == [False, True]


def test_a_sample_rate_takes_both_branches_and_a_state_matches_the_batch():
    model = build(
        """(float[?,?] x, float[2,?,4] state, int64 rate) => (float[2,?,4] y) {
            level = ReduceMean <axes = [1]> (x)
            mixed = Add(state, level)
            wide = Equal(rate, known)
            y = If(wide) <
                then_branch = high () => (float[2,?,4] a) { a = Neg(mixed) },
                else_branch = low () => (float[2,?,4] b) { b = Abs(mixed) }
            >
        }""",
        {"known": 16000},
    )
    samples = generated(model)
    assert [sample["rate"] for sample in samples] == [16000, 8000]
    assert samples[0]["state"].shape[1] == samples[0]["x"].shape[0] == 2


def test_lengths_fit_their_sequences_and_a_speed_is_moderate():
    model = build(
        """(float[B,L] x, int64[B] n, float[1] s) => (bool[B,L] keep, float[T] frames) {
            shape = Shape(x)
            length = Gather(shape, one)
            places = Range(zero, length, one)
            column = Unsqueeze(n, axes)
            keep = Less(places, column)
            stretched = Div(hundred, s)
            count = Cast <to = 7> (stretched)
            frames = ConstantOfShape(count)
        }""",
        {"zero": 0, "one": 1, "axes": [1], "hundred": 100.0},
    )
    for sample in generated(model):
        assert sample["n"].max() == sample["x"].shape[1] and sample["n"].min() > 1
        assert 0.5 < sample["s"][0] < 2


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,3] x) => (float[N,3] y) { y = Log(x) }",
        "(int32[N] a, int32[N] b) => (int32[N] y) { y = Div(a, b) }",
        "(float[M,K] a, float[J,N] b) => (float[M,N] y) { y = MatMul(a, b) }",
        "(float[2,3] x, int64[3] s) => (float[?,?,?] y) { y = Reshape(x, s) }",
        "(float[2,3] x, int64[1] k) => (float[2,?] y, int64[2,?] i) { y, i = TopK(x, k) }",
        "(float[3,4] x, int64[N] i) => (float[N,4] y) { y = Gather(x, i) }",
        "(float[] x) => (float[] y) { y = GlobalMaxPool(x) }",
        '(float[n] a, float["2*n"] b) => (float[?] y) { c = Concat <axis=0> (a, a) y = Add(c, b) }',
        "(string[N] x) => (int64[1] y) { y = Shape(x) }",
    ],
)
def test_retries_find_what_a_fussy_operator_accepts(text):
    generated(build(text))


def test_a_default_is_used_once_and_replaced_once():
    model = build("(float[3] x, float[3] g) => (float[3] y) { y = Mul(x, g) }", {"g": normal(3)})
    first, second = generated(model)
    assert "g" not in first and (second["g"] != normal(3)).all()


def test_says_what_the_reference_objected_to():
    model = build("(float[N] x) => (float[7,11,13] y) { y = Reshape(x, s) }", {"s": [7, 11, 13]})
    with pytest.raises(InputError, match=r"Reshape.*shapes"):
        generate_inputs(read_model(model))


def test_a_given_member_takes_its_place_in_a_merged_input():
    model = build("(float[2,N] both) => (float[2,N] y) { y = Neg(both) }")
    model.metadata_props.add(
        key=METADATA_KEY, value=encode_mapping({"both": ["a", "b"]}, ["a", "b"])
    )
    for sample in generated(model, given={"b": normal(3)}):
        np.testing.assert_array_equal(sample["both"][1], normal(3))
