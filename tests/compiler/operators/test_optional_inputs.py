"""ONNX Runtime's own operators, with each choice of their optional inputs, against it.

Their text is often silent, so their meaning is what ONNX Runtime computes.
"""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

from tests.support.models import normal, ort_answer
from tests.support.native import Native
from tests.support.ort_operators import levels, rotary_tables

pytestmark = pytest.mark.slow

ORT_REFUSALS = (ort_state.Fail, ort_state.InvalidArgument, ort_state.RuntimeException)
_seeds = itertools.count()


def floats(*shape):
    return normal(*shape, seed=next(_seeds))


def u8(*shape):
    return levels(np.uint8, *shape, seed=next(_seeds))


def i8(*shape):
    """Of 7 bits, where ONNX Runtime's products cannot saturate."""
    return levels(np.int8, *shape, seed=next(_seeds)) // 2


def steps(*shape):
    return np.asarray(0.01 + abs(floats(*shape)) / 50, np.float32)


@dataclass
class Maybe:
    """Optional inputs that are given or left out together."""

    arrays: tuple

    def __init__(self, *arrays):
        self.arrays = arrays


@dataclass
class Call:
    op_type: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: tuple = ("y",)
    tolerance: float = 2e-5

    def choices(self):
        optional = [n for n, x in enumerate(self.inputs) if isinstance(x, Maybe)]
        for given in itertools.product([True, False], repeat=len(optional)):
            kept, arrays = dict(zip(optional, given, strict=True)), []
            for n, x in enumerate(self.inputs):
                group = x.arrays if n in kept else [x]
                arrays += [array if kept.get(n, True) else None for array in group]
            yield arrays

    def model(self, arrays):
        """The first input is fed, and the others are weights."""
        names = ["" if x is None else f"x{n}" for n, x in enumerate(arrays)]
        while not names[-1]:
            names.pop()
        node = helper.make_node(
            self.op_type, names, self.outputs, domain="com.microsoft", **self.attributes
        )
        kind = helper.np_dtype_to_tensor_dtype(arrays[0].dtype)
        graph = helper.make_graph(
            [node],
            "call",
            [helper.make_tensor_value_info("x0", kind, arrays[0].shape)],
            [helper.make_empty_tensor_value_info(name) for name in self.outputs if name],
            [
                numpy_helper.from_array(np.asarray(x), name)
                for name, x in zip(names[1:], arrays[1:], strict=False)
                if name
            ],
        )
        opsets = [helper.make_opsetid("", 18), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


COS, SIN = rotary_tables(8, rows=32).values()
PRESENT = ("y", "keys", "values")


def grouped(length, past, last, new=None, places=None, **attributes):
    batch, total = len(last), max(last) + 1
    new = length if new is None else new
    places = np.arange(batch * (places or length))[::-1].reshape(batch, -1)
    inputs = [
        *(floats(batch, length, 64), floats(batch, new, 32), floats(batch, new, 32)),
        Maybe(floats(batch, 2, past, 16), floats(batch, 2, past, 16)),
        *(np.int32(last), np.int32(total), COS, SIN, Maybe(places)),
        *(Maybe(floats(batch, 1, length, total)), Maybe(floats(4))),
    ]
    heads = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1}
    return Call("GroupQueryAttention", inputs, heads | attributes, PRESENT)


def packed(call):
    """The keys and values come inside the queries."""
    joined = np.concatenate(call.inputs[:3], -1)
    return replace(call, inputs=[joined, None, None, *call.inputs[3:]])


def normalized(call):
    return replace(call, inputs=[*call.inputs, None, None, Maybe(floats(16), floats(16))])


def multi_head(mask, past=2, queries=3, split=False, **attributes):
    keys = 3 + past
    key, value = (floats(2, 2, 3, 8) if split else floats(2, 3, 16) for _ in range(2))
    inputs = [floats(2, queries, 16), key, value, Maybe(floats(48)), Maybe(np.int32(mask))]
    inputs.append(Maybe(floats(1, 2, queries, keys)))
    if past:
        inputs.append(floats(2, 2, past, 8))
        inputs.append(floats(2, 2, past, 8))
    outputs = PRESENT if past else ("y",)
    return Call("MultiHeadAttention", inputs, {"num_heads": 2} | attributes, outputs)


def projected(mask, past=0, **attributes):
    inputs = [floats(2, 3, 12), floats(12, 48) / 4, floats(48), Maybe(np.int32(mask))]
    inputs += [floats(2, 2, 2, past, 8) if past else None, Maybe(floats(2, 1, 3, 3 + past))]
    return Call("Attention", inputs, {"num_heads": 2} | attributes, ("y", "present"))


def coarse(call):
    """The scores of a row that is all hidden lie near -10,000, where float32 has steps of 1e-3."""
    return replace(call, tolerance=1e-3)


def rotary(shape, places, **attributes):
    return Call("RotaryEmbedding", [floats(*shape), np.int64(places), COS, SIN], attributes)


def quantized(*shape):
    return [u8(*shape), steps(), Maybe(u8())]


RESULT = [4 * steps(), Maybe(u8())]
SUMS = ("y", "", "", "sum")
FLAGS = [[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]]
TOKENS = np.int32([[3, 1, 4], [1, 5, 2]])
ROWS = [[3, 1, 7], [0, 9, 2]]

CALLS = {
    "grouped, first prompt": grouped(3, 0, [2, 2]),
    "grouped, padded first prompt": grouped(4, 6, [3, 1], local_window_size=2),
    "grouped, capped first prompt": grouped(4, 0, [3, 1], local_window_size=2, softcap=3.0),
    "grouped, first token": grouped(1, 0, [0, 0], rotary_interleaved=1),
    "grouped, later prompt": grouped(3, 4, [6], places=5, softcap=2.0),
    "grouped, ragged step": grouped(1, 6, [4, 2], places=3, smooth_softmax=1),
    "grouped, shared cache": grouped(1, 7, [4, 2], new=0),
    "grouped, shared cache, later prompt": grouped(2, 5, [4], new=0, local_window_size=2),
    "grouped, shared cache, first prompt": grouped(4, 4, [3, 1], new=0),
    "grouped, packed first prompt": packed(grouped(3, 0, [2, 1], scale=0.4)),
    "grouped, packed step": packed(grouped(1, 5, [4, 3], local_window_size=1)),
    "grouped, not turned": grouped(3, 4, [6], do_rotary=0),
    "grouped, not causal": grouped(4, 0, [3, 2], causal=0),
    "grouped, normalized": normalized(grouped(2, 3, [4])),
    "multi-head, ends": multi_head([5, 2]),
    "multi-head, ends and offsets": multi_head([2, 3, 0, 3, 6, 0, 3, 6], past=0),
    "multi-head, offsets and a past": multi_head([5, 3, 0, 3, 6, 0, 5, 10], unidirectional=1),
    "multi-head, ends and starts": multi_head([5, 4, 1, 0]),
    "multi-head, flags for each query": multi_head(np.tri(3, 5, 1)[None].repeat(2, 0)),
    "multi-head, flags": multi_head(FLAGS, unidirectional=1, mask_filter_value=-3.0),
    "multi-head, hidden row": coarse(multi_head([[0, 0, 1], [0, 0, 0]], past=0, unidirectional=1)),
    "multi-head, one query": multi_head([3, 2], past=0, queries=1, unidirectional=1),
    "multi-head, split keys": multi_head([[1, 0, 1], [1, 1, 0]], past=0, split=True, scale=0.3),
    "projected, ends and starts": projected([5, 4, 1, 0], past=2),
    "projected, ends and offsets": projected([2, 3, 0, 3, 6, 0, 3, 6]),
    "projected, one flag a row": coarse(projected([[1], [0]])),
    "projected, flags": projected(FLAGS, past=2, unidirectional=1),
    "rotary, wide table": rotary((2, 3, 32), ROWS, num_heads=2, rotary_embedding_dim=8),
    "rotary, wide table, start": rotary((2, 2, 3, 16), [5], num_heads=2, rotary_embedding_dim=4),
    "rotary, part": rotary((2, 3, 48), ROWS, num_heads=2, rotary_embedding_dim=16, interleaved=1),
    "rotary, wide, interleaved": rotary(
        (2, 3, 32), ROWS, num_heads=2, rotary_embedding_dim=12, interleaved=1
    ),
    "rotary, scale": rotary((2, 3, 32), ROWS, scale=0.5),
    "skip": Call(
        "SkipLayerNormalization",
        [floats(2, 3, 8), floats(1, 3, 8), floats(8), Maybe(floats(8)), Maybe(floats(8))],
        outputs=SUMS,
    ),
    "skip, simplified": Call(
        "SkipSimplifiedLayerNormalization",
        [floats(2, 3, 8), floats(3, 8), floats(8), Maybe(floats(8))],
        outputs=SUMS,
    ),
    "embed": Call(
        "EmbedLayerNormalization",
        [
            *(TOKENS, TOKENS % 2, floats(6, 8), floats(9, 8), floats(2, 8), floats(8), floats(8)),
            *(Maybe(np.int32([[1, 0, 1], [2, 1, 0]])), Maybe(np.int32([[8, 0, 2]]))),
        ],
        outputs=("y", "counts", "sum"),
    ),
    "embed, no segments": Call(
        "EmbedLayerNormalization",
        [TOKENS, None, floats(6, 8), floats(9, 8), None, floats(8), floats(8), Maybe(TOKENS % 2)],
        outputs=("y", "counts"),
    ),
    "embed, quantized": Call(
        "QEmbedLayerNormalization",
        [
            *(TOKENS, TOKENS % 2, u8(6, 8), u8(9, 8), u8(2, 8), u8(8), u8(8), Maybe(TOKENS % 2)),
            *(steps() for _ in range(5)),
            *(u8() for _ in range(5)),
        ],
        outputs=("y", "counts"),
    ),
    "fast gelu": Call("FastGelu", [floats(3, 8), Maybe(floats(8))]),
    "fused gemm": Call(
        "FusedGemm",
        [floats(4, 3), floats(4, 5), Maybe(floats(3, 1))],
        {"transA": 1, "alpha": 0.5, "beta": 2.0, "activation": "Tanh"},
    ),
    "fused conv": Call(
        "FusedConv",
        [floats(1, 4, 5, 5), floats(6, 2, 3, 3), Maybe(floats(6)), Maybe(floats(1, 6, 3, 3))],
        {"group": 2, "activation": "HardSigmoid", "activation_params": [0.1, 0.4]},
    ),
    "n bits": Call(
        "MatMulNBits",
        [floats(3, 40), u8(5, 3, 8), steps(5, 3), Maybe(u8(5, 2)), None, Maybe(floats(5))],
        {"K": 40, "N": 5, "block_size": 16},
    ),
    "n bits, float zeros": Call(
        "MatMulNBits",
        [floats(3, 32), u8(5, 2, 8), steps(10), 8 + floats(10), None, Maybe(floats(5))],
        {"K": 32, "N": 5, "block_size": 16},
    ),
    "gather blocks": Call(
        "GatherBlockQuantized",
        [u8(6, 24), np.int64([[5, -1], [0, 2]]), steps(6, 3), Maybe(u8(6, 2))],
        {"block_size": 16},
    ),
    "dynamic product": Call(
        "DynamicQuantizeMatMul", [floats(3, 8), i8(8, 5), steps(5), Maybe(i8(5)), Maybe(floats(5))]
    ),
    "integer product": Call(
        "MatMulIntegerToFloat",
        [u8(2, 3, 8), i8(8, 5), steps(), steps(5), Maybe(u8()), Maybe(i8(5)), Maybe(floats(5))],
    ),
    "gemm": Call(
        "QGemm",
        [
            *(u8(3, 8), steps(), u8(), i8(5, 8), steps(5), i8(5)),
            *(Maybe(np.int32(i8(5)) * 40), Maybe(20 * steps(), u8())),
        ],
        {"transB": 1, "alpha": 0.5},
    ),
    "attention, quantized": Call(
        "QAttention",
        [
            *(u8(2, 3, 12), i8(12, 48), floats(48), steps(), steps(48) / 4),
            *(Maybe(np.int32(FLAGS)), Maybe(u8()), Maybe(i8(48)), floats(2, 2, 2, 2, 8)),
        ],
        {"num_heads": 2, "unidirectional": 1},
        ("y", "present"),
        1e-4,
    ),
    "lstm": Call(
        "DynamicQuantizeLSTM",
        [
            *(floats(4, 2, 6), i8(2, 6, 20), i8(2, 5, 20), Maybe(floats(2, 40))),
            *(Maybe(np.int32([4, 2])), Maybe(floats(2, 2, 5), floats(2, 2, 5))),
            Maybe(floats(2, 15)),
            *(steps(2) / 2, np.int8([0, 0]), steps(2) / 2, np.int8([0, 0])),
        ],
        {"hidden_size": 5, "direction": "bidirectional"},
        ("y", "hidden", "cell"),
        0.03,  # ONNX Runtime rounds the states to 8 bits.
    ),
    "add": Call("QLinearAdd", [*quantized(3, 8), *quantized(8), *RESULT]),
    "mul": Call("QLinearMul", [*quantized(3, 8), *quantized(3, 1), *RESULT]),
    # ONNX Runtime aborts on these three if a zero point is left out.
    "leaky": Call("QLinearLeakyRelu", [u8(3, 8), steps(), u8(), steps(), u8()], {"alpha": 0.3}),
    "sigmoid": Call("QLinearSigmoid", [u8(3, 8), steps(), u8(), steps(), u8()]),
    "softmax": Call(
        "QLinearSoftmax",
        [u8(2, 3, 4), steps(), u8(), np.float32(1 / 256), np.uint8(0)],
        {"opset": 11, "axis": 1},
    ),
    "pool": Call(
        "QLinearAveragePool",
        [*quantized(1, 2, 5, 5), *RESULT],
        {"kernel_shape": [2, 2], "pads": [1, 0, 0, 1], "count_include_pad": 1},
    ),
    "quantize": Call("QuantizeLinear", [floats(3, 8), steps(3), Maybe(u8(3))], {"axis": 0}),
    "dequantize": Call("DequantizeLinear", [u8(3, 8), steps(8), Maybe(u8(8))], {"axis": 1}),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_choice_that_ort_runs_gives_its_answer(call):
    compared = 0
    for arrays in call.choices():
        model, inputs = call.model(arrays), {"x0": arrays[0]}
        try:
            expected = ort_answer(model, inputs)
        except ORT_REFUSALS:
            continue
        actual, compared = Native(model).run(inputs), compared + 1
        for name, want in expected.items():
            # A quantized result may round to the next level.
            allowed = 1 if want.dtype.itemsize == 1 else call.tolerance * abs(want).max()
            np.testing.assert_allclose(
                actual[name].astype(float),
                want.astype(float),
                rtol=0,
                atol=allowed,
                err_msg=f"{name}, given {list(model.graph.node[0].input)}",
                strict=True,
            )
    assert compared
