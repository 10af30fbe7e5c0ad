import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from onnxkiln.base.errors import InputError, ModelError
from tests.support.models import assert_close, normal, ort_answer
from tests.support.native import Native, agrees
from tests.support.operators import feed, graph
from tests.support.ort_operators import ort_graph, rotary_tables

pytestmark = pytest.mark.usefixtures("guard_pages")

# Batch, queries, past and all keys.
STEPS = [
    {"B": batch, "S": new, "P": past, "T": past + new}
    for batch, new, past in [(2, 19, 0), (3, 1, 110), (1, 5, 7), (1, 1, 0)]
]
HEADS = "float[B,6,S,8] q, float[B,2,S,8] k, float[B,2,S,5] v"
PAST = "float[B,2,P,8] pk, float[B,2,P,5] pv"


def at_each_step(model, tolerance=2e-5):
    feeds = [feed(model, sizes) for sizes in STEPS]
    return agrees(model, *feeds, tolerance=tolerance).kernels(feeds[0])


def test_causal_grouped_attention_is_one_kernel_that_copies_no_keys():
    assert at_each_step(graph(HEADS, "y = Attention <is_causal=1> (q, k, v)", opset=23)) == [
        "map",  # The last key of each query.
        "attention",
    ]


@pytest.mark.parametrize("mask", ["bool[B,1,S,T]", "float[S,T]"])
def test_attention_with_a_past_and_a_mask(mask):
    body = "y, y1, y2 = Attention <is_causal=1, softcap=4.0> (q, k, v, mask, pk, pv)"
    assert "attention" in at_each_step(graph(f"{HEADS}, {mask} mask, {PAST}", body, opset=23))


def test_windows_and_key_counts_follow_the_standards_reference():
    body = """y = Attention <q_num_heads=4, kv_num_heads=2, left_window_size=3,
        right_window_size=1> (q, k, v, , , , counts)"""
    inputs = "float[B,S,32] q, float[B,T,16] k, float[B,T,16] v, int64[B] counts"
    model = graph(inputs, body, opset=25)
    given = feed(model, {"B": 3, "S": 6, "T": 120}, counts=[120, 2, 50])
    native = Native(model)
    assert_close(native.run(given), {"y": ReferenceEvaluator(model).run(None, given)[0]}, 1e-5)
    assert "attention" in native.kernels(given)


def test_heads_that_do_not_divide_are_an_error():
    inputs = "float[1,5,2,8] q, float[1,2,2,8] k, float[1,2,2,8] v"
    with pytest.raises(ModelError, match="5 query heads cannot share 2"):
        Native(graph(inputs, "y = Attention(q, k, v)", opset=23))


@pytest.mark.parametrize(
    ("shape", "call", "pairs"),
    [
        ("B,3,S,64", "RotaryEmbedding (x, cos, sin, at)", 32),
        ("B,S,30", "RotaryEmbedding <num_heads=3, rotary_embedding_dim=6> (x, cos, sin, at)", 3),
        ("B,3,S,20", "ms.RotaryEmbedding <interleaved=1> (x, at, cos, sin)", 10),
        ("B,S,48", "ms.RotaryEmbedding (x, first, cos, sin)", 8),
    ],
)
def test_rotary_embedding(shape, call, pairs):
    constants = rotary_tables(pairs) | {"first": [4]}
    model = ort_graph(f"float[{shape}] x, int64[B,S] at", f"y = {call}", constants, opset=23)
    places = [np.arange(n["B"] * n["S"]).reshape(n["B"], -1)[:, ::-1] for n in STEPS]
    agrees(model, *(feed(model, n, at=at) for n, at in zip(STEPS, places, strict=True)))


def grouped(attributes="", more="", packed=False, inputs="", pairs=8):
    operands = "float[B,S,160] q" if packed else "float[B,S,96] q, float[B,S,32] k, float[B,S,32] v"
    return ort_graph(
        f"""{operands}, float[B,2,P,16] pk, float[B,2,P,16] pv, int32[B] last,
            int32 total {inputs}""",
        f"""y, y1, y2 = ms.GroupQueryAttention <num_heads=6, kv_num_heads=2 {attributes}>
            (q, {"," if packed else "k, v"}, pk, pv, last, total {more})""",
        rotary_tables(pairs) | {"sinks": 3 * normal(6)},
    )


def full_step(model, sizes):
    places = np.tile(np.arange(sizes["P"], sizes["T"]) + 3, (sizes["B"], 1))
    return feed(model, sizes, last=[sizes["T"] - 1] * sizes["B"], total=sizes["T"], at=places)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attributes": ", do_rotary=1", "more": ", cos, sin", "packed": True},
        {"attributes": ", local_window_size=4, softcap=5.0, scale=0.1"},
        {"attributes": ", smooth_softmax=1"},
        {"attributes": ", causal=0"},
        {
            "attributes": ", do_rotary=1, rotary_interleaved=1",
            "more": ", cos, sin, at, bias, sinks",
            "inputs": ", int64[B,S] at, float[B,1,S,T] bias",
        },
    ],
    ids=["plain", "packed", "window", "smooth", "both ways", "everything"],
)
def test_group_query_attention(options):
    model = grouped(**options)
    feeds = [full_step(model, sizes) for sizes in STEPS]
    assert "attention" in agrees(model, *feeds, tolerance=2e-5).kernels(feeds[0])


@pytest.mark.parametrize("window", [-1, 3])
def test_each_item_of_a_grouped_batch_has_its_own_length(window):
    model = grouped(f", do_rotary=1, local_window_size={window}", ", cos, sin")
    padded_prompt = feed(model, {"B": 2, "S": 9, "P": 0}, last=[8, 4], total=9)
    ragged_step = feed(model, {"B": 3, "S": 1, "P": 9}, last=[9, 5, 0], total=10)
    with_room = feed(model, {"B": 2, "S": 1, "P": 30}, last=[6, 3], total=7)
    prompt_with_room = feed(model, {"B": 1, "S": 4, "P": 30}, last=[3], total=4)
    agrees(model, padded_prompt, ragged_step, with_room, prompt_with_room, tolerance=2e-5)


@pytest.mark.parametrize("capacity", [4, 7])
def test_a_sliding_window_cache_evicts_as_onnx_runtime_does(capacity):
    model = grouped(", do_rotary=1, local_window_size=4, sliding_window_cache=1", ", cos, sin")
    native = Native(model)
    steps = [(2, [2]), (9, [9]), (1, [3, 8, 9, 12]), (3, [9]), (9, [12]), (2, [11])]
    for new, totals in steps:
        sizes = {"B": len(totals), "S": new, "P": capacity}
        inputs = feed(model, sizes, last=np.subtract(totals, 1), total=max(totals))
        expected = ort_answer(model, inputs)
        for item, held in enumerate(totals):
            while held > capacity:
                held -= capacity - 4 + 1
            expected["y1"][item, :, held:] = expected["y2"][item, :, held:] = 0
        assert_close(native.run(inputs), expected, 2e-5)
    with pytest.raises(InputError, match="a window of 4 does not fit in a cache of 3"):
        native.run(feed(model, {"B": 1, "S": 1, "P": 3}, last=[0], total=1))


def test_a_sliding_window_cache_gives_the_same_bits_however_a_text_is_cut():
    native = Native(grouped(", local_window_size=50, sliding_window_cache=1"))
    text = {"q": normal(1, 260, 96), "k": normal(1, 260, 32), "v": normal(1, 260, 32, seed=1)}

    def in_steps(*ends):
        state, rows = dict.fromkeys(("pk", "pv"), np.zeros((1, 2, 50, 16), np.float32)), []
        for start, end in zip((0, *ends), ends, strict=False):
            new = {name: x[:, start:end] for name, x in text.items()}
            sizes = {"last": np.int32([end - 1]), "total": np.int32(end)}
            answer = native.run(new | state | sizes)
            state = {"pk": answer["y1"], "pv": answer["y2"]}
            rows.append(answer["y"])
        return np.concatenate(rows, 1)

    assert np.array_equal(in_steps(260), in_steps(70, 71, 200, 203, 259, 260))


@pytest.mark.parametrize(("attributes", "held"), [("", 2), ('<activation="silu", dilation=2>', 4)])
def test_a_causal_convolution_carries_its_last_inputs(attributes, held):
    model = ort_graph(
        f"float[B,24,S] x, float[B,24,{held}] state",
        f"y, y1 = ms.CausalConvWithState {attributes} (x, taps, bias, state)",
        {"taps": normal(24, 1, 3), "bias": normal(24)},
    )
    agrees(model, *(feed(model, sizes) for sizes in STEPS))


def test_a_float16_cache_stays_float16():
    model = grouped()
    for value in model.graph.input[:5]:
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    agrees(model, full_step(model, STEPS[2]), tolerance=2e-3)


def test_an_empty_batch_gives_empty_results():
    model = grouped()
    results = Native(model).run(feed(model, {"B": 0, "S": 1, "P": 4}, total=5))
    assert [x.shape for x in results.values()] == [(0, 1, 96), (0, 2, 5, 16), (0, 2, 5, 16)]


def test_lengths_beyond_the_cache_are_an_error():
    model = grouped()
    native, sizes = Native(model), {"B": 1, "S": 1, "P": 4}
    for last, total in [(5, 5), (-3, 5), (900, 901), (0, 0)]:
        with pytest.raises(InputError, match=r"seqlens_k|total_sequence_length"):
            native.run(feed(model, sizes, last=[last], total=total))


@pytest.mark.parametrize("mask", ["B,T", "B,S,T", "B"])
def test_multi_head_attention(mask):
    model = ort_graph(
        f"""float[B,S,16] q, float[B,S,16] k, float[B,S,16] v, int32[{mask}] mask,
            float[1,2,S,T] extra, float[B,2,P,8] pk, float[B,2,P,8] pv""",
        """y, y1, y2 = ms.MultiHeadAttention <num_heads=2, unidirectional=1>
            (q, k, v, bias, mask, extra, pk, pv)""",
        {"bias": normal(48)},
    )
    feeds = [feed(model, sizes) for sizes in STEPS]
    for given, sizes in zip(feeds, STEPS, strict=True):
        given["mask"] = np.clip(abs(given["mask"]), 0, 1 if "T" in mask else sizes["T"])
        given["mask"][..., 0 if "T" in mask else slice(None)] |= 1
    assert "attention" in agrees(model, *feeds, tolerance=2e-5).kernels(feeds[0])


@pytest.mark.parametrize(
    "sources", ["float[B,T,16] k, float[B,T,6] v", "float[B,2,T,8] k, float[B,2,T,8] v"]
)
def test_multi_head_cross_attention(sources):
    body = "y = ms.MultiHeadAttention <num_heads=2, scale=0.2> (q, k, v)"
    assert at_each_step(ort_graph(f"float[B,S,16] q, {sources}", body)) == ["decode", "attention"]


def test_attention_with_its_projection_and_a_past():
    model = ort_graph(
        "float[B,S,12] x, float[2,B,2,P,8] past",
        "y, y1 = ms.Attention <num_heads=2, unidirectional=1> (x, w, bias, , past)",
        {"w": normal(12, 48) / 8, "bias": normal(48)},
    )
    assert "attention" in at_each_step(model)


def test_attention_with_ends_and_starts_and_narrow_values():
    model = ort_graph(
        "float[B,S,12] x, int32[M] mask",
        "y = ms.Attention <num_heads=2, qkv_hidden_sizes=[16, 16, 6]> (x, w, bias, mask)",
        {"w": normal(12, 38) / 8, "bias": normal(38)},
    )
    agrees(model, *(feed(model, STEPS[0], mask=mask) for mask in ([19, 4], [19, 9, 2, 5])))


def test_a_causal_bound_is_compared_inside_the_attention_kernels():
    body = "y = Attention <is_causal=1> (q, k, v)"
    model = graph("float[1,2,S,8] q, float[1,2,T,8] k, float[1,2,T,8] v", body, opset=23)
    given = feed(model, {"S": 200, "T": 300})
    native = agrees(model, given, tolerance=2e-5)
    assert native.program.arena_bytes(given) < 200 * 300
