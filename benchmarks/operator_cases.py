"""One node of each operator, at a size that real models give it."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxkiln.base.specs import Array


@dataclass(frozen=True)
class Weight:
    array: Array


@dataclass(frozen=True)
class Case:
    """Arrays among the `operands` are inputs. Weights, lists and numbers are constants."""

    operator: str
    operands: tuple[Any, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    opset: int = 21
    note: str = ""
    domain: str = ""

    @property
    def title(self) -> str:
        return f"{self.operator}, {self.note}" if self.note else self.operator

    @property
    def inputs(self) -> dict[str, Array]:
        return {f"x{n}": x for n, x in enumerate(self.operands) if isinstance(x, np.ndarray)}

    def model(self) -> onnx.ModelProto:
        names = ["" if x is None else f"x{n}" for n, x in enumerate(self.operands)]
        results = [f"y{n}" for n in range(self.outputs)]
        constants = [
            numpy_helper.from_array(_constant(x), name)
            for name, x in zip(names, self.operands, strict=True)
            if name and name not in self.inputs
        ]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.inputs.items()
        ]
        node = helper.make_node(
            self.operator, names, results, domain=self.domain, **self.attributes
        )
        outputs = [*map(helper.make_empty_tensor_value_info, results)]
        graph = helper.make_graph([node], self.operator, inputs, outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(self.domain, 1)] if self.domain else []
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _constant(x: Any) -> Array:
    if isinstance(x, Weight):
        return x.array
    array = np.asarray(x)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def case(
    operator: str,
    *operands: Any,
    outputs: int = 1,
    opset: int = 21,
    note: str = "",
    domain: str = "",
    **attributes: Any,
) -> Case:
    return Case(operator, operands, attributes, outputs, opset, note, domain)


_random = np.random.default_rng(0)


def normal(*shape: int) -> Array:
    return _random.standard_normal(shape, np.float32)


def uniform(*shape: int) -> Array:
    return _random.uniform(0.05, 0.95, shape).astype(np.float32)


def whole(stop: int, *shape: int, dtype: type = np.int64) -> Array:
    return _random.integers(0, stop, shape).astype(dtype)


def weight(*shape: int) -> Weight:
    return Weight(normal(*shape) / 16)


TOKENS, IMAGE = (4, 128, 768), (1, 64, 56, 56)


def _elementwise() -> Iterator[Case]:
    x, y, positive = normal(*TOKENS), normal(*TOKENS), uniform(*TOKENS)
    flags, bits = (x > 0, y > 0), [whole(30, *TOKENS, dtype=np.uint32) for _ in range(2)]
    unary = """Abs Asinh Atan Ceil Celu Cos Cosh Dropout Elu Erf Exp Floor Gelu HardSigmoid
        HardSwish Identity IsInf IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin
        Sinh Softplus Softsign Tan Tanh ThresholdedRelu"""
    binary = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mul Sub Sum"
    yield from (case(name, x) for name in unary.split())
    yield from (case(name, positive) for name in ("Acos", "Asin", "Atanh", "Log", "Reciprocal"))
    yield from (case(name, x, y) for name in binary.split())
    yield from (case(name, *flags) for name in ("And", "Or", "Xor"))
    yield from (case(f"Bitwise{name}", *bits) for name in ("And", "Or", "Xor"))
    yield from (case("Sqrt", positive), case("Acosh", positive + 1), case("Swish", x, opset=24))
    yield from (case("Not", flags[0]), case("BitwiseNot", bits[0]), case("Where", flags[0], x, y))
    yield from (case("Clip", x, 0.0, 6.0), case("PRelu", x, weight(768)), case("Cast", x, to=7))
    yield from (case("Pow", positive, y), case("Pow", x, 3.0, note="a cube"))
    yield case("BitShift", *bits, direction="LEFT")
    yield case("CastLike", x, np.float16(0))
    yield case("Mod", x * 100, positive, fmod=1, note="floats")
    yield case("Mod", whole(10**6, *TOKENS), whole(99, *TOKENS) + 1, note="integers")
    yield case("QuantizeLinear", x, 0.02, np.uint8(128))
    yield case("DequantizeLinear", whole(256, *TOKENS, dtype=np.uint8), 0.02, np.uint8(128))
    yield case("DynamicQuantizeLinear", x, outputs=3)


def _reductions() -> Iterator[Case]:
    x, image, gain = uniform(*TOKENS), normal(*IMAGE), weight(768)
    channels = [Weight(uniform(64)) for _ in range(4)]
    for name in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Sum", "SumSquare"):
        yield case(f"Reduce{name}", x, [-1])
        yield case(f"Reduce{name}", x, [1], note="an inner axis")
    yield case("ReduceProd", x / 10 + 0.95, [-1])
    for name in ("ArgMax", "ArgMin", "Hardmax", "LogSoftmax", "Softmax", "LpNormalization"):
        yield case(name, x, axis=-1)
        yield case(name, image, axis=1, note="over channels")
    yield from (case("CumSum", x, -1), case("CumSum", x, 1, note="an inner axis"))
    yield case("CumProd", x / 10 + 0.95, 1, opset=26)
    yield case("LayerNormalization", x, gain, gain)
    yield case("RMSNormalization", x, gain, opset=23)
    yield case("BatchNormalization", image, *channels)
    yield case("InstanceNormalization", image, *channels[:2])
    yield case("GroupNormalization", image, *channels[:2], num_groups=8)
    yield from (case("MeanVarianceNormalization", image), case("LRN", image, size=5))


def _selections() -> Iterator[Case]:
    corners = uniform(1, 8400, 2) * 600
    boxes = np.concatenate([corners, corners + uniform(1, 8400, 2) * 100], 2)
    limits, regions = ([100], [0.45], [0.5]), boxes[0, :300].copy()
    yield case("TopK", normal(1, 50257), [50], outputs=2, note="50 of a vocabulary")
    yield case("TopK", normal(1, 24000), [300], outputs=2, note="300 detections")
    yield case("TopK", normal(1024, 64), [8], outputs=2, note="8 of 64 experts")
    yield case("TopK", normal(1, 20000), [20000], outputs=2, note="a whole sort")
    yield case("NonMaxSuppression", boxes, uniform(1, 80, 8400) ** 12, *limits, note="80 classes")
    yield case("NonMaxSuppression", boxes, uniform(1, 1, 8400), [8400], [0.45], note="one class")
    yield case("NonZero", normal(*TOKENS) > 1)
    yield case("Compress", normal(8400, 85), normal(8400) > 0, axis=0)
    yield case("Unique", whole(1000, 20000), outputs=4)
    sizes = {"output_height": 7, "output_width": 7, "sampling_ratio": 2, "spatial_scale": 1 / 16}
    yield case("RoiAlign", normal(1, 256, 50, 50), regions, np.zeros(300, np.int64), **sizes)


def _movement() -> Iterator[Case]:
    x, image, table = normal(*TOKENS), normal(*IMAGE), normal(4096, 256)
    rows, places = _random.permutation(4096)[:1024], whole(4096, 1024, 256)
    yield from (case("Reshape", x, [512, 768]), case("Flatten", x), case("Unsqueeze", x, [1]))
    yield from (case("Squeeze", image, [0]), case("Expand", x[:1].copy(), list(TOKENS)))
    yield from (case("Concat", x, x, axis=-1), case("Split", x, axis=-1, num_outputs=3, outputs=3))
    yield from (case("Slice", x, [1], [700], [2]), case("Tile", image, [1, 1, 2, 2]))
    yield case("Slice", image, [0, 0], [56, 56], [2, 3], [2, 2], note="every other pixel")
    yield case("Transpose", normal(2048, 2048), note="a large matrix")
    yield case("Transpose", image, perm=[0, 2, 3, 1], note="to channels last")
    yield case("Transpose", normal(4, 128, 12, 64), perm=[0, 2, 1, 3], note="heads")
    yield case("Pad", image, [0, 0, 1, 1] * 2)
    yield case("Pad", image, [0, 0, 3, 3] * 2, mode="reflect", note="reflecting")
    yield from (case(name, image, blocksize=2) for name in ("DepthToSpace", "SpaceToDepth"))
    yield from (case("Trilu", normal(512, 512)), case("EyeLike", normal(512, 512)))
    yield case("CenterCropPad", image, [48, 64], axes=[2, 3])
    yield case("Col2Im", normal(1, 288, 784), [30, 30], [3, 3])
    yield case("ReverseSequence", normal(128, 8, 256), whole(128, 8) + 1)
    yield from (case("Gather", table, rows), case("GatherND", table, rows[:, None]))
    yield from (case("GatherElements", table, places), case("OneHot", rows, 256, [0.0, 1.0]))
    yield case("ScatterND", table, rows[:, None], normal(1024, 256))
    yield case("ScatterElements", table, places, normal(1024, 256), reduction="add")
    yield case("TensorScatter", normal(1, 8, 1024, 64), normal(1, 8, 16, 64), whole(9, 1), opset=24)
    yield case("ConstantOfShape", np.array(TOKENS))
    yield case("Range", np.array(0), np.array(100_000), np.array(1))


def _images() -> Iterator[Case]:
    image, window = normal(*IMAGE), {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}
    yield from (case(f"{name}Pool", image, **window) for name in ("Average", "Lp", "Max"))
    yield from (case(f"Global{name}Pool", image) for name in ("Average", "Lp", "Max"))
    places = _random.permutation(image.size * 4)[: image.size].reshape(IMAGE)
    yield case("MaxUnpool", image, places, kernel_shape=[2, 2], strides=[2, 2])
    for mode in ("nearest", "linear", "cubic"):
        yield case("Resize", image, None, [1.0, 1.0, 2.0, 2.0], mode=mode, note=mode)
    yield case("GridSample", image, uniform(1, 56, 56, 2) * 2 - 1)
    yield case("Conv", image, weight(64, 64, 3, 3), pads=[1] * 4)
    yield case("Conv", image, weight(64, 1, 3, 3), pads=[1] * 4, group=64, note="depthwise")
    yield case("ConvTranspose", image, weight(64, 32, 4, 4), strides=[2, 2], pads=[1] * 4)
    offsets = normal(1, 18, 56, 56)
    yield case("DeformConv", image, weight(64, 64, 3, 3), offsets, pads=[1] * 4)
    levels, filters = (
        whole(256, *IMAGE, dtype=np.uint8),
        Weight(whole(99, 64, 64, 3, 3, dtype=np.int8)),
    )
    yield case("ConvInteger", levels, Weight(filters.array.view(np.uint8)))
    yield case("QLinearConv", levels, *_UNSIGNED, filters, *_SIGNED, 9.0, np.uint8(0))


_UNSIGNED, _SIGNED = (0.02, np.uint8(128)), (0.01, np.int8(0))


def _products() -> Iterator[Case]:
    x, w, heads = normal(128, 768), weight(768, 768), normal(1, 12, 256, 64)
    levels, matrix = (
        whole(256, 128, 768, dtype=np.uint8),
        Weight(whole(99, 768, 768, dtype=np.int8)),
    )
    yield from (case("MatMul", x, w), case("Gemm", x, w, weight(768), transB=1))
    yield case("MatMul", x.astype(float), Weight(w.array.astype(float)), note="float64")
    yield case("Einsum", heads, heads, equation="bhqd,bhkd->bhqk")
    yield from (case("MatMulInteger", levels, matrix), case("Det", normal(512, 8, 8)))
    yield case("QLinearMatMul", levels, *_UNSIGNED, matrix, *_SIGNED, 9.0, np.uint8(0))
    yield case("Attention", heads, heads, heads, opset=23)
    yield case(
        "RotaryEmbedding", heads, weight(512, 32), weight(512, 32), whole(512, 1, 256), opset=23
    )
    steps, lengths = normal(200, 8, 128), np.int32([200, *[20] * 7])
    for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4)):
        weights = weight(1, gates * 128, 128), weight(1, gates * 128, 128)
        yield case(name, steps, *weights, hidden_size=128)
    yield case("LSTM", steps, *weights, None, lengths, hidden_size=128, note="padded")
    yield case("DFT", normal(100, 512, 1), onesided=1)
    yield case("DFT", normal(4, 16000, 2), note="long and complex")
    yield case("STFT", normal(1, 48000, 1), 160, Weight(uniform(400)))


def _decoders() -> Iterator[Case]:
    contrib = functools.partial(case, domain="com.microsoft")
    experts, width, hidden = 32, 1024, 512
    routing = {"k": 4, "activation_type": "swiglu", "swiglu_fusion": 1}
    up, down = (
        (
            Weight(whole(256, experts, columns, depth // 2, dtype=np.uint8)),
            Weight(uniform(experts, columns, depth // 32) / 99),
        )
        for columns, depth in ((2 * hidden, width), (width, hidden))
    )
    state = normal(1, 16, 128, 128)
    for tokens, note in ((1, "one token"), (128, "a prompt")):
        x, scores = normal(tokens, width), normal(tokens, experts)
        yield contrib("QMoE", x, scores, *up, None, *down, block_size=32, note=note, **routing)
        heads = [normal(1, tokens, 2048) / 12 for _ in range(3)]
        gates = -uniform(1, tokens, 16), uniform(1, tokens, 16)
        counts = {"q_num_heads": 16, "kv_num_heads": 16}
        yield contrib("LinearAttention", *heads, state, *gates, outputs=2, note=note, **counts)


def _draws() -> Iterator[Case]:
    chances = uniform(*TOKENS)
    yield from (case(f"Random{name}Like", chances) for name in ("Normal", "Uniform"))
    yield from (case(f"Random{name}", shape=TOKENS) for name in ("Normal", "Uniform"))
    yield from (case("Bernoulli", chances), case("Multinomial", normal(8, 32000)))


FAMILIES = {
    "elementwise": _elementwise,
    "reductions": _reductions,
    "selections": _selections,
    "movement": _movement,
    "images": _images,
    "products": _products,
    "decoders": _decoders,
    "draws": _draws,
}
