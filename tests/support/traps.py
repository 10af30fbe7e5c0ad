"""Tiny models that a careless rewrite or engine gets wrong, with answers from NumPy formulas.

`trap(name)` builds one of `NAMES`. Feed inputs by name, because a data set may leave out an input
that has a default value.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator
from numpy.typing import NDArray
from onnx import helper

from tests.support.models import build

Array = NDArray[Any]
Tensors = dict[str, Array]

INT64 = np.iinfo(np.int64)


@dataclass(frozen=True)
class Case:
    """A model in ONNX text syntax, its data sets, and the formula for its outputs."""

    text: str
    feeds: list[Tensors]
    expect: Callable[..., list[Array]]
    constants: Tensors = field(default_factory=dict)
    opset: int = 17


Builder = Callable[[Generator], Case]
BUILDERS: dict[str, Builder] = {}


def case(builder: Builder) -> Builder:
    """Register a case under its function's name."""
    BUILDERS[builder.__name__] = builder
    return builder


def normal(rng: Generator, *shape: int) -> Array:
    return rng.standard_normal(shape).astype(np.float32)


def batches(rng: Generator, *row_shape: int) -> list[Tensors]:
    """Two data sets for an input `x`, with batch sizes 1 and 3."""
    return [{"x": normal(rng, n, *row_shape)} for n in (1, 3)]


def f32(value: float) -> Array:
    return np.array(value, np.float32)


def i64(value: int | list[int]) -> Array:
    return np.array(value, np.int64)


def softmax(x: Array, axes: tuple[int, ...] = (-1,)) -> Array:
    e = np.exp(x - x.max(axes, keepdims=True))
    return np.asarray(e / e.sum(axes, keepdims=True))


def standardize(x: Array) -> Array:
    return np.asarray((x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5))


def batchnorm_constants(rng: Generator, channels: int) -> Tensors:
    constants = {name: normal(rng, channels) for name in ("gain", "shift", "mean")}
    return constants | {"var": np.exp2(rng.integers(-1, 3, channels)).astype(np.float32)}


def batchnorm(x: Array, constants: Tensors) -> Array:
    """Inference-mode batch normalization over axis 1."""
    c = {name: value.reshape(-1, *[1] * (x.ndim - 2)) for name, value in constants.items()}
    return np.asarray((x - c["mean"]) / np.sqrt(c["var"] + 1e-5) * c["gain"] + c["shift"])


def spelled_out_layernorm(feeds: list[Tensors], scale: Array, bias: Array) -> Case:
    """Layer normalization of the last axis, written with elementary operators."""
    text = """(float[N,4,4] x) => (float[N,4,4] y) {
        mean = ReduceMean <axes = [-1]> (x)
        centered = Sub(x, mean)
        squared = Pow(centered, two)
        variance = ReduceMean <axes = [-1]> (squared)
        guarded = Add(variance, epsilon)
        deviation = Sqrt(guarded)
        unit = Div(centered, deviation)
        scaled = Mul(unit, scale)
        y = Add(scaled, bias)
    }"""
    constants = {"two": f32(2), "epsilon": f32(1e-5), "scale": scale, "bias": bias}
    return Case(text, feeds, lambda x: [standardize(x) * scale + bias], constants)


# Fusion


@case
def pad_zero_then_maxpool(rng: Generator) -> Case:
    """Explicit zeros win the maximum over negative data; a pool's own padding never does."""
    text = """(float[N,2,5,5] x) => (float[N,2,5,5] y) {
        padded = Pad(x, pads)
        y = MaxPool <kernel_shape = [3, 3]> (padded)
    }"""

    def expect(x: Array) -> list[Array]:
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
        return [sliding_window_view(padded, (3, 3), (2, 3)).max((-2, -1))]

    feeds = [{"x": -1 - np.abs(feed["x"])} for feed in batches(rng, 2, 5, 5)]
    return Case(text, feeds, expect, {"pads": i64([0, 0, 1, 1, 0, 0, 1, 1])})


@case
def identity_transpose_then_matmul(rng: Generator) -> Case:
    """A Transpose that keeps the axis order must not turn into a Gemm transpose flag."""
    text = """(float[4,4] x) => (float[4,3] y) {
        same = Transpose <perm = [0, 1]> (x)
        product = MatMul(same, w)
        y = Add(product, b)
    }"""
    w, b = normal(rng, 4, 3), normal(rng, 3)
    return Case(text, [{"x": normal(rng, 4, 4)}], lambda x: [x @ w + b], {"w": w, "b": b})


@case
def intermediates_are_outputs(rng: Generator) -> Case:
    """Values inside fusable patterns are graph outputs too, so they have to survive."""
    text = """(float[N,2,4] x) => (float[N,2,4] product, float[N,2,4] total, float[N,2,4] y) {
        product = MatMul(x, w)
        dense = Add(product, b)
        total = Add(dense, x)
        y = LayerNormalization(total, scale, bias)
    }"""
    w, b, scale, bias = normal(rng, 4, 4), normal(rng, 4), normal(rng, 4), normal(rng, 4)

    def expect(x: Array) -> list[Array]:
        total = x @ w + b + x
        return [x @ w, total, standardize(total) * scale + bias]

    return Case(text, batches(rng, 2, 4), expect, {"w": w, "b": b, "scale": scale, "bias": bias})


@case
def shared_conv_weight(rng: Generator) -> Case:
    """Three convolutions share a weight, and each is followed by different arithmetic."""
    text = """(float[N,3,2,2] x) => (float[N,3,2,2] y) {
        first = Conv(x, w)
        normed = BatchNormalization(first, gain, shift, mean, var)
        second = Conv(normed, w)
        scaled = Mul(second, factor)
        y = Conv(scaled, w)
    }"""
    w, factor, norm = normal(rng, 3, 3, 1, 1) / 2, normal(rng, 3, 1, 1), batchnorm_constants(rng, 3)

    def conv(x: Array) -> Array:
        return np.asarray(np.einsum("oi,nihw->nohw", w[:, :, 0, 0], x))

    def expect(x: Array) -> list[Array]:
        return [conv(conv(batchnorm(conv(x), norm)) * factor)]

    return Case(text, batches(rng, 3, 2, 2), expect, {"w": w, "factor": factor} | norm)


@case
def repeated_operand(rng: Generator) -> Case:
    """One value fills several inputs of a node, so one consumer is not one use."""
    text = """(float[N,3,3] x) => (float[N,3,6] y) {
        flipped = Transpose <perm = [0, 2, 1]> (x)
        square = MatMul(flipped, flipped)
        doubled = Add(square, square)
        y = Concat <axis = -1> (doubled, doubled)
    }"""
    return Case(text, batches(rng, 3, 3), lambda x: [np.tile(2 * (x @ x).swapaxes(1, 2), 2)])


# Constant folding


@case
def overridable_initializer(rng: Generator) -> Case:
    """An initializer that is also an input is only a default; the second data set replaces it."""
    text = """(float[N,3] x, float[3] gain) => (float[N,3] y) {
        magnitude = Abs(gain)
        y = Mul(x, magnitude)
    }"""
    default, feeds = np.ones(3, np.float32), batches(rng, 3)
    feeds[1]["gain"] = normal(rng, 3)
    return Case(text, feeds, lambda x, gain=default: [x * np.abs(gain)], {"gain": default})


@case
def random_twins(rng: Generator) -> Case:
    """Two unseeded random nodes look identical but draw different numbers."""
    text = """(float[N,3] x) => (float[N,3] y) {
        first = RandomUniform <shape = [64]> ()
        second = RandomUniform <shape = [64]> ()
        gap = Sub(first, second)
        distance = ReduceL1 <keepdims = 0> (gap)
        one = Sign(distance)
        y = Add(x, one)
    }"""
    return Case(text, batches(rng, 3), lambda x: [x + 1])


@case
def large_constant_of_shape(rng: Generator) -> Case:
    """Folding the fill would store 16 MiB in a model of a few hundred bytes."""
    text = """(float[2048] x) => (float[2048] y) {
        fill = ConstantOfShape <value = float[1] {0.5}> (size)
        grid = Add(fill, x)
        y = ReduceMax <axes = [0], keepdims = 0> (grid)
    }"""
    return Case(text, [{"x": normal(rng, 2048)}], lambda x: [x + 0.5], {"size": i64([2048, 2048])})


@case
def minus_one_dimensions(rng: Generator) -> Case:
    """Some exporters write -1 for an unknown dimension; it is not a size to fold."""
    text = """(float[-1,-1,2] x) => (float[-1,2] y) {
        shape = Shape(x)
        length = Gather(shape, one)
        divisor = Cast <to = 1> (length)
        total = ReduceSum <keepdims = 0> (x, one)
        y = Div(total, divisor)
    }"""
    feeds = [{"x": normal(rng, 1, 5, 2)}, {"x": normal(rng, 3, 4, 2)}]
    return Case(text, feeds, lambda x: [x.mean(1)], {"one": i64([1])})


@case
def stale_batch_annotation(rng: Generator) -> Case:
    """The input was given a free batch axis afterwards; the other annotations still say 1."""
    text = """(float[N,2,3] x) => (float[1,6] y) <float[1,2,3] active> {
        active = Relu(x)
        shape = Shape(active)
        batch = Gather(shape, zero)
        target = Concat <axis = 0> (batch, rest)
        y = Reshape(active, target)
    }"""
    constants = {"zero": i64([0]), "rest": i64([-1])}
    return Case(text, batches(rng, 2, 3), lambda x: [np.maximum(x, 0).reshape(-1, 6)], constants)


# Graph structure


@case
def if_captures_noop(rng: Generator) -> Case:
    """Only the branches read the removable Cast and the constant, by name from outside."""
    text = """(float[N,3] x, bool flag) => (float[N,3] y) {
        active = Relu(x)
        same = Cast <to = 1> (active)
        y = If(flag) <
            then_branch = plus () => (float[N,3] raised) { raised = Add(same, offset) },
            else_branch = minus () => (float[N,3] lowered) { lowered = Sub(same, offset) }
        >
    }"""
    offset = normal(rng, 3)

    def expect(x: Array, flag: Array) -> list[Array]:
        return [np.maximum(x, 0) + (offset if flag else -offset)]

    feeds = [{"x": normal(rng, n, 3), "flag": np.array(n == 1)} for n in (1, 3)]
    return Case(text, feeds, expect, {"offset": offset})


@case
def nested_function_attribute(rng: Generator) -> Case:
    """An attribute passes through two local functions and is renamed at each step."""
    text = """(float[N,6] x) => (float[N,6] y) {
        gentle = local.Block <leak = 0.5> (x)
        steep = local.Block <leak = 3.0> (x)
        y = Sub(gentle, steep)
    }
    <domain: "local", opset_import: ["local": 1]>
    Block <leak> (a) => (b) { b = local.Leaky <slope: float = @leak> (a) }
    <domain: "local", opset_import: ["": 17]>
    Leaky <slope> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }
    """
    return Case(text, batches(rng, 6), lambda x: [-2.5 * np.minimum(x, 0)])


@case
def unsorted_nodes(rng: Generator) -> Case:
    """Consumers come before producers, which the standard forbids but published models do."""
    text = """(float[N,3] x) => (float[N,3] y) {
        y = Add(active, x)
        active = Relu(product)
        product = MatMul(x, flipped)
        flipped = Transpose(w)
    }"""
    w = normal(rng, 3, 3)
    return Case(text, batches(rng, 3), lambda x: [np.maximum(x @ w.T, 0) + x], {"w": w})


# Shapes and opsets


@case
def reshape_chain_with_zero(rng: Generator) -> Case:
    """A 0 in a target shape copies from the nearest input, unless allowzero makes it a size."""
    text = """(float[N,6] x, float[0,4] nothing) => (float[3,N,2] copied, float[5,0] literal) {
        rows = Reshape(x, three_rows)
        copied = Reshape(rows, keep_first)
        columns = Reshape(nothing, two_columns)
        literal = Reshape <allowzero = 1> (columns, five_by_zero)
    }"""
    constants = {
        "three_rows": i64([3, -1]),
        "keep_first": i64([0, -1, 2]),
        "two_columns": i64([-1, 2]),
        "five_by_zero": i64([5, 0]),
    }
    feeds = [feed | {"nothing": normal(rng, 0, 4)} for feed in batches(rng, 6)]
    return Case(
        text, feeds, lambda x, nothing: [x.reshape(3, -1, 2), nothing.reshape(5, 0)], constants
    )


@case
def softmax_before_opset_13(rng: Generator) -> Case:
    """The old Softmax defaults to axis 1 and normalizes all axes from there on together."""
    text = "(float[N,3,5] x) => (float[N,3,5] y) { y = Softmax(x) }"
    return Case(text, batches(rng, 3, 5), lambda x: [softmax(x, (1, 2))], opset=11)


@case
def slice_chain_with_sentinels(rng: Generator) -> Case:
    """Two slices name one axis as 1 and as -1, with ends at the limits of int64."""
    text = """(float[N,9] x) => (float[N,4] y) {
        odd = Slice(x, one, highest, one, two)
        y = Slice(odd, minus_one, lowest, minus_one, minus_one)
    }"""
    values = {"one": 1, "two": 2, "minus_one": -1, "highest": INT64.max, "lowest": INT64.min}
    constants = {name: i64([value]) for name, value in values.items()}
    return Case(text, batches(rng, 9), lambda x: [x[:, 1::2][:, ::-1]], constants)


@case
def empty_reduction(rng: Generator) -> Case:
    """Summing or multiplying over an axis of length 0 gives zeros, not an empty result."""
    text = """(float[N,3] x) => (float[1,3] total, float[3,3] gram) {
        total = ReduceSum(x, zero)
        flipped = Transpose(x)
        gram = MatMul(flipped, x)
    }"""
    feeds = [{"x": normal(rng, n, 3)} for n in (4, 0)]
    return Case(text, feeds, lambda x: [x.sum(0, keepdims=True), x.T @ x], {"zero": i64([0])})


# Narrowing to float16: these are float32 models, and the trap is in converting them.


@case
def fp16_variance_overflow(rng: Generator) -> Case:
    """Inputs and outputs fit float16 but the squares do not, and the damage stays finite."""
    feeds = batches(rng, 4, 4)
    for feed in feeds:
        feed["x"][:, 0, 0] = 900
    return spelled_out_layernorm(feeds, normal(rng, 4), normal(rng, 4))


@case
def fp16_mask_minimum(rng: Generator) -> Case:
    """The mask constant is -inf in float16: times 0, or across a whole row, that makes NaN."""
    text = """(float[N,4] x, int64[N,4] keep) => (float[N,4] y) {
        kept = Cast <to = 1> (keep)
        hidden = Sub(one, kept)
        penalty = Mul(hidden, lowest)
        masked = Add(x, penalty)
        y = Softmax(masked)
    }"""
    lowest = float(np.finfo(np.float32).min)
    keep = np.array([[1, 1, 1, 0], [1, 1, 1, 1], [0, 0, 0, 0]], np.int64)

    def expect(x: Array, keep: Array) -> list[Array]:
        return [softmax(x + (1 - keep) * lowest)]

    feeds = [{"x": normal(rng, n, 4), "keep": keep[:n]} for n in (1, 3)]
    return Case(text, feeds, expect, {"one": f32(1), "lowest": f32(lowest)})


# Batching


@case
def batch_dependent_quantization(rng: Generator) -> Case:
    """Rows share one quantization scale, so a row's result changes with its batch mates."""
    text = """(float[N,6] x) => (float[N,3] y) {
        levels, step, origin = DynamicQuantizeLinear(x)
        counts = MatMulInteger(levels, w, origin)
        real = Cast <to = 1> (counts)
        y = Mul(real, step)
    }"""
    w, row = rng.integers(-8, 8, (6, 3)).astype(np.int8), normal(rng, 1, 6)

    def expect(x: Array) -> list[Array]:
        low, high = min(x.min(), 0), max(x.max(), 0)
        step = (high - low) / 255
        origin = np.rint(-low / step)
        return [(np.clip(np.rint(x / step) + origin, 0, 255) - origin) @ w * step]

    feeds = [{"x": row}, {"x": np.vstack([row, 100 * normal(rng, 1, 6)])}]
    return Case(text, feeds, expect, {"w": w})


NAMES = tuple(BUILDERS)


@dataclass(frozen=True)
class Trap:
    """A model, and pairs of inputs and right outputs."""

    model: onnx.ModelProto
    data: list[tuple[Tensors, Tensors]]


def trap(name: str) -> Trap:
    # Seeding by name keeps a case's data the same when other cases are added or moved.
    spec = BUILDERS[name](np.random.default_rng(zlib.crc32(name.encode())))
    model = build(spec.text, spec.constants, opset=spec.opset)
    return Trap(model, [(feed, expected_outputs(model, spec, feed)) for feed in spec.feeds])


def expected_outputs(model: onnx.ModelProto, spec: Case, feed: Tensors) -> Tensors:
    """Evaluate the formula in float64 and round each result to its declared type."""
    wide = {k: v.astype(np.float64) if v.dtype == np.float32 else v for k, v in feed.items()}
    return {
        info.name: np.asarray(
            value, helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        )
        for info, value in zip(model.graph.output, spec.expect(**wide), strict=True)
    }
