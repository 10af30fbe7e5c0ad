import numpy as np
import pytest

from onnxkiln.base.padding import Padding
from onnxkiln.graph.analysis.padding.proof import find_padding
from onnxkiln.graph.analysis.rows import rows_dependent
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.support.models import assert_close, normal, ort_answer
from tests.support.padded import ADDED, EVERY_TOKEN, MEAN, batch, encoder, on_features

DISTANCES = """
    steps = Range(zero, length, unit) down = Unsqueeze(steps, axis1) apart = Sub(down, steps)
"""
BY_DISTANCE = "seen = And(truths, near) masked = Where(seen, scores, lowest)"
WINDOW = f"{DISTANCES} far = Abs(apart) near = LessOrEqual(far, unit) {BY_DISTANCE}"
CHOSEN = "masked = Where(truths, scores, lowest)"
# As PyTorch spells mask[rows[:, None, None], columns[None, None, :]].
GATHERED = """
    both = Shape(ids) count = Gather(both, zero) flags = Cast<to = 9>(attention_mask)
    rows = Range(zero, count, unit) columns = Range(zero, length, unit)
    a12 = Constant<value = int64[2] {1, 2}>() a01 = Constant<value = int64[2] {0, 1}>()
    a3 = Constant<value = int64[1] {3}>()
    r = Unsqueeze(rows, a12) c = Unsqueeze(columns, a01) grid = Max(r, c) target = Shape(grid)
    re = Expand(r, target) ce = Expand(c, target) ru = Unsqueeze(re, a3) cu = Unsqueeze(ce, a3)
    pairs = Concat<axis = -1>(ru, cu) seen = GatherND(flags, pairs)
    masked = Where(seen, scores, lowest)
"""


def fused(flags, source="x"):
    """A layer as ONNX Runtime's optimizer leaves it. `flags` makes its mask."""
    layer = f"""
        seen = com.microsoft.Attention<num_heads = 2>({source}, wqkv, bqkv, flags)
        sum = com.microsoft.SkipLayerNormalization(seen, {source}, gain, gain)
        bent = com.microsoft.BiasGelu(sum, gain)
        y = Gather<axis = 1>(bent, zero)"""
    return {"head": flags + layer}


PROVED = {
    "added mask": {},
    "minus infinity": {"hide": "masked = Where(truths, scores, never)"},
    "gathered mask": {"hide": GATHERED},
    "causal": {"hide": f"{DISTANCES} near = GreaterOrEqual(apart, zero) {BY_DISTANCE}"},
    "window": {"hide": WINDOW},
    "large scores under the lowest number": {"embed": "x = Mul(placed, low)", "hide": CHOSEN},
    "large values that are normalized": {
        "embed": "big = Mul(placed, low) x = LayerNormalization(big, gain)"
    },
    "a normalization that is spelled out": {
        "embed": """
            big = Mul(placed, low) squares = Mul(big, big) mean = ReduceMean(squares, axis2)
            sum = Add(mean, one) root = Sqrt(sum) x = Div(big, root)"""
    },
    "mean of kept tokens": {"head": MEAN},
    "maximum of kept tokens": {
        "head": """
            column = Unsqueeze(real, axis2) flags = Cast<to = 9>(column)
            shown = Where(flags, mixed, lowest) y = ReduceMax(shown, axis1)"""
    },
    "counted positions": {
        "embed": "ranks = CumSum(attention_mask, unit) p = Gather(places, ranks) x = Add(words, p)"
    },
    "static quantization": {
        "embed": "n = QuantizeLinear(placed, one) x = DequantizeLinear(n, one)"
    },
    "masked tokens": {"head": "column = Unsqueeze(real, axis2) y = Mul(states, column)"},
    "fused attention": {
        "head": """
            heads = Unsqueeze(x, axis1) keys = Unsqueeze(truths, axis1)
            square = Concat<axis = 0>(axis1, axis1, sizes, sizes) full = Expand(keys, square)
            seen = Attention(heads, heads, heads, full) y = Gather<axis = 2>(seen, zero)""",
        "opset": 23,
    },
    "ONNX Runtime's attention, with flags": fused("flags = Cast<to = 6>(attention_mask)"),
    "ONNX Runtime's attention, with lengths": fused(
        "n = ReduceSum<keepdims = 0>(attention_mask, axis1) flags = Cast<to = 6>(n)"
    ),
    "ONNX Runtime's embedding": fused(
        """tokens = Cast<to = 6>(ids) ones = Cast<to = 6>(attention_mask)
        e, flags = com.microsoft.EmbedLayerNormalization(
            tokens, "", table, places, "", gain, gain, ones)""",
        source="e",
    ),
    "ONNX Runtime's multi-head attention": {
        "head": """
            flags = Cast<to = 6>(attention_mask)
            seen = com.microsoft.MultiHeadAttention<num_heads = 2>(q, x, x, "", flags)
            y = Gather<axis = 1>(seen, zero)"""
    },
}

REFUSED = {
    "ONNX Runtime's attention, with other flags": fused("flags = Cast<to = 6>(ids)"),
    "ONNX Runtime's attention, with other lengths": fused(
        "n = ReduceSum<keepdims=0>(attention_mask, axis1) m = Add(n, unit) flags = Cast<to=6>(m)"
    ),
    "no mask on the scores": {"hide": "masked = Identity(scores)"},
    "a mild mask": {"hide": "h = Sub(one, weights) b = Mul(h, mild) masked = Add(scores, b)"},
    "zeroed scores": {"hide": "masked = Mul(scores, weights)"},
    "an inverted mask": {"hide": "masked = Where(truths, lowest, scores)"},
    "masked queries": {
        "hide": "t = Transpose<perm=[0,2,1]>(truths) masked = Where(t, scores, lowest)"
    },
    "a query that sees nothing": {"hide": f"{DISTANCES} near = Greater(apart, zero) {BY_DISTANCE}"},
    "mean of all tokens": {"head": "y = ReduceMean(states, axis1)"},
    "mean of masked tokens": {
        "head": "c = Unsqueeze(real, axis2) s = Mul(states, c) y = ReduceMean(s, axis1)"
    },
    "maximum of zeroed tokens": {
        "head": "c = Unsqueeze(real, axis2) s = Mul(states, c) y = ReduceMax(s, axis1)"
    },
    "last token": {"head": "y = Gather<axis = 1>(states, last)"},
    "second token": {"head": "y = Gather<axis = 1>(states, unit)"},
    "scaled by the length": {"embed": "n = Cast<to = 1>(length) x = Div(placed, n)"},
    "counted from the end": {
        "embed": "back = Range(length, zero, last) p = Gather(places, back) x = Add(words, p)"
    },
    "summed from the end": {"embed": "x = CumSum<reverse = 1>(placed, unit)"},
    "convolution": {
        "embed": """
            t = Transpose<perm = [0, 2, 1]>(placed) c = Conv<pads = [1, 1]>(t, kernel)
            x = Transpose<perm = [0, 2, 1]>(c)"""
    },
    "dynamic quantization": {
        "embed": "n, s, z = DynamicQuantizeLinear(placed) x = DequantizeLinear(n, s, z)"
    },
    "scores that outweigh the mask": {"embed": "x = Mul(placed, low)"},
    "fused scores that outweigh the mask": fused(
        "flags = Cast<to = 6>(attention_mask) big = Mul(x, low)", source="big"
    ),
    "NaN in the padding": {"embed": "x = Sqrt(placed)", "hide": CHOSEN},
    "infinity in the padding": {"embed": "c = Unsqueeze(real, axis2) x = Div(placed, c)"},
    "overflow": {"embed": "x = Mul(placed, lowest)", "hide": CHOSEN},
    "zero times minus infinity": {
        "hide": "h = Sub(one, weights) b = Mul(h, never) masked = Add(scores, b)"
    },
    "a padded query that sees nothing": {"hide": WINDOW.replace("lowest", "never"), "head": MEAN},
    "an index that may be out of range": {
        "embed": "next = Add(ids, unit) p = Gather(places, next) far = Mul(next, next)"
        " o = Gather(places, far) x = Add(p, o)"
    },
    "a whole number that may be divided by 0": {
        "embed": "n = Div(unit, attention_mask) f = Cast<to = 1>(n) c = Unsqueeze(f, axis2)"
        " x = Mul(placed, c)"
    },
    "mixed rows": {"embed": "m = ReduceMean(placed, axis0) x = Sub(placed, m)"},
}


def proof_of(source):
    model = read_model(source)
    clean_up(model, portable=False)
    return find_padding(model, rows_dependent(model))


@pytest.mark.parametrize("case", PROVED)
def test_what_is_proved_holds_on_onnx_runtime(case):
    model = encoder(**PROVED[case])
    padding = proof_of(model)
    assert isinstance(padding, Padding), padding
    assert (padding.mask, padding.padding_dependent_outputs) == ("attention_mask", [])
    inputs = batch("1110000", "1000000", "1111111")
    whole = ort_answer(model, inputs)["y"]
    for row, length in enumerate(inputs["attention_mask"].sum(axis=1)):
        alone = ort_answer(model, {name: x[row : row + 1, :length] for name, x in inputs.items()})
        widths = [(0, full - own) for full, own in zip(whole.shape, alone["y"].shape, strict=True)]
        padded = np.pad(alone["y"], [(0, 0), *widths[1:]])
        assert_close({"y": padded}, {"y": whole[row : row + 1]})


@pytest.mark.parametrize("case", REFUSED)
@pytest.mark.parametrize("rows", ["batch", 1])
def test_a_model_that_may_see_its_padding_is_refused(case, rows):
    model = encoder(**REFUSED[case])
    if rows == 1 and case != "mixed rows":  # Then the proof about rows has nothing to look at.
        for value in model.graph.input:
            value.type.tensor_type.shape.dim[0].dim_value = 1
    assert " node " in proof_of(model)


def test_outputs_that_can_tell_and_the_longest_length_are_named():
    padding = proof_of(encoder(head=EVERY_TOKEN))
    assert (padding.padding_dependent_outputs, padding.position_axes, padding.longest) == (
        ["y"],
        {"y": [1]},
        64,
    )


def test_a_table_of_positions_limits_the_length_and_one_of_words_the_ids():
    for ranks, longest in (
        ("r = Range(zero, length, unit)", 64),
        ("r = CumSum(attention_mask, unit)", 63),
        ("n = Range(zero, length, unit) near = Less(n, unit) r = Where(near, n, unit)", 2**20),
    ):
        padding = proof_of(encoder(embed=f"{ranks} p = Gather(places, r) x = Add(words, p)"))
        assert (padding.longest, padding.limits) == (longest, {"ids": (-40, 39)})


@pytest.mark.parametrize("hide", [ADDED, CHOSEN])
def test_float_inputs_at_their_limit_give_the_same_answer(hide):
    model = on_features(hide)
    padding = proof_of(model)
    low, high = padding.limits["features"]
    assert low == -high and (high > 1e6 if hide == CHOSEN else 4 <= high < 100)
    signs = np.sign(normal(1, 64, 8))
    signs[0, 0] /= 2  # The padding has the larger scores.
    inputs = {"features": high * signs, "attention_mask": np.int64([[1] + [0] * 63])}
    alone = ort_answer(model, {name: array[:, :1] for name, array in inputs.items()})
    assert_close(alone, ort_answer(model, inputs))


def test_a_mask_is_found_by_what_it_does():
    model = encoder()
    model.graph.input[1].name = "visible"
    for node in model.graph.node:
        node.input[:] = ["visible" if name == "attention_mask" else name for name in node.input]
    assert proof_of(model).mask == "visible"
