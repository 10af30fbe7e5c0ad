"""ONNX Runtime's own operators. They have no schema here, so a record states its whole results."""

import functools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxkiln.graph.fact import Fact, need
from onnxkiln.graph.intervals import Interval, around_zero, union
from onnxkiln.graph.nodes import constant, is_used, optional
from onnxkiln.graph.operators.products import keys_and_values
from onnxkiln.graph.operators.record import AxisMap, Kind, Operator, Role, define, operator, record
from onnxkiln.sizes.dims import Dim

_DOMAIN = "com.microsoft"
_WITH_PAST = [*[Role.OTHER] * 3, Role.PAST]
_plain = functools.partial(define, domain=_DOMAIN)
_quantized = functools.partial(_plain, kind=Kind.QUANTIZATION)

_plain("CausalConvWithState FusedConv FusedGemm FusedMatMul")
_plain("MatMulIntegerToFloat", weight_levels=[(1, 5)])
_plain("QEmbedLayerNormalization RotaryEmbedding SimplifiedLayerNormalization")
_quantized("DynamicQuantizeLSTM", weight_levels=[(1, 9), (2, 11)])
_quantized("DynamicQuantizeMatMul", weight_levels=[(1, 3)])
_quantized("QAttention", weight_levels=[(1, 7)], caches={1: (8, 3)})
_quantized("QGemm", weight_levels=[(3, 5)])
_quantized("QuantizeLinear QLinearAdd QLinearAveragePool QLinearConcat", makes_levels=True)
_quantized("QLinearGlobalAveragePool QLinearLeakyRelu QLinearMul QLinearSigmoid", makes_levels=True)
_quantized("QLinearSoftmax QLinearWhere", makes_levels=True)
_quantized("DequantizeLinear", dequantizes=True, keeps_relative_error=True)


class LikeFirstInput(Operator):
    def results(self) -> list[Fact]:
        return [Fact(self.x.dtype, self.x.dims)]


@record("BiasGelu FastGelu Gelu QuickGelu", _DOMAIN)
class Gelu(LikeFirstInput):
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_except(axis, [-1])

    def float_interval(self, *inputs: Interval) -> Interval:
        return union((sum(inputs[1:], inputs[0]), Interval(0, 0)))


class FusedAttention(Operator):
    """Its rules apply only without a past. Its mask is a padding mask or the rows' lengths."""

    roles = _WITH_PAST
    sequences: Sequence[int] = (0, 1, 2)  # The inputs that give the queries, keys and values.
    mask_input = 4
    score_bias_input = 5

    def width(self) -> Dim:
        return self.fact(self.sequences[-1]).dims[2]

    def results(self) -> list[Fact]:
        need(all(self.fact(index).rank == 3 for index in self.sequences))
        return [Fact(self.x.dtype, (*self.x.dims[:2], self.width()))]

    def has_no_past(self) -> bool:
        pasts = [self.optional(past) for past, _ in self.caches.values()]
        return not any([*pasts, *self.inputs[6:], *map(is_used, self.node.outputs[1:])])

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(self.has_no_past())
        if self.optional(self.mask_input):  # A longer mask also holds where each row starts.
            need(self.fact(self.mask_input).dims[0] == self.x.dims[0])
        batched = (*self.sequences, self.mask_input, self.score_bias_input)
        return self.map_batch(result, axis, batched)


@record("MultiHeadAttention", _DOMAIN, caches=keys_and_values(6))
class MultiHeadAttention(FusedAttention):
    def head_size(self, output: int) -> int | None:
        if self.optional(output) and len(self.fact(output).shape or ()) == 4:  # Split into heads.
            return self.input_width(output)
        return _share(self.input_width(output), self.attribute("num_heads", 0))


@record("Attention", _DOMAIN, caches={1: (4, 3)})
class ProjectedAttention(FusedAttention):
    sequences, mask_input = (0,), 3

    def width(self) -> Dim:
        widths = self.attribute("qkv_hidden_sizes")
        return widths[2] if widths else self.fact(1).dims[1] // 3


@record("GroupQueryAttention", _DOMAIN, roles=_WITH_PAST, caches=keys_and_values(3))
class GroupQueryAttention(Operator):
    takes_padding = False  # It takes the sum of a row's mask for the row's length.

    def head_size(self, output: int) -> int | None:
        heads, shared = self.attribute("num_heads", 0), self.attribute("kv_num_heads", 0)
        # Without keys, the first input holds the queries, the keys and the values.
        counts = [heads, shared, shared] if self.optional(1) else [heads + 2 * shared]
        sizes = [_share(self.input_width(at), count) for at, count in enumerate(counts)]
        for user, slot in self.node.outputs[0].uses():  # Its result is as wide as its queries.
            if (
                slot == 0
                and (weight := constant(optional(user, 1))) is not None
                and weight.ndim > 1
            ):
                sizes.append(_share(operator(user).demanded_sizes(weight.shape).get(-1), heads))
        return next(filter(None, sizes), None)

    def cache_window(self) -> int | None:
        window: int = self.attribute("local_window_size", -1)
        return window if self.attribute("sliding_window_cache") and window > 0 else None


def _share(width: int | None, heads: int) -> int | None:
    return width // heads if width and heads > 0 else None


@record("SkipLayerNormalization SkipSimplifiedLayerNormalization", _DOMAIN)
class SkipLayerNormalization(Operator):
    def results(self) -> list[Fact]:
        return [Fact(self.x.dtype, self.x.dims), Fact(), Fact(), Fact(self.x.dtype, self.x.dims)]

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(axis < -1)
        return AxisMap({0: axis, 1: axis})


@record("EmbedLayerNormalization", _DOMAIN)
class EmbedLayerNormalization(Operator):
    roles = (Role.INDEX, Role.INDEX, *[Role.OTHER] * 6, Role.INDEX)

    def table(self, index: int) -> tuple[ir.Value, int] | None:
        table = self.optional({0: 2, 1: 4}.get(index, 3))
        return (table, 0) if table and Role.INDEX in self.role(index) else None

    def results(self) -> list[Fact]:
        dtype, shape = self.fact(2).dtype, (*self.x.dims, self.fact(2).dims[1])
        return [Fact(dtype, shape), Fact(ir.DataType.INT32, shape[:1]), Fact(dtype, shape)]

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        return self.map_batch(result, axis, (0, 1, 7, 8))  # Tokens, segments, mask and positions.


@record("GatherBlockQuantized", _DOMAIN, kind=Kind.QUANTIZATION, dequantizes=True)
class GatherBlockQuantized(Operator):
    roles = (Role.OTHER, Role.INDEX, Role.OTHER)

    def table(self, index: int) -> tuple[ir.Value, int] | None:
        return (self.operand(0), self.attribute("gather_axis", 0)) if index == 1 else None


@record("MatMulNBits", _DOMAIN, block_weights=(1, 2, 3))
class MatMulNBits(Operator):
    def demanded_sizes(self, weight: Sequence[int]) -> Mapping[int, int]:
        return {-1: self.attribute("K", 0)}

    def columns(self) -> int | None:
        return int(self.attribute("N", 0)) or None

    def results(self) -> list[Fact]:
        need(self.x.rank)
        return [Fact(self.x.dtype, (*self.x.dims[:-1], int(self.attribute("N"))))]

    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(axis < -1)
        return AxisMap({0: axis})

    def float_interval(self, *inputs: Interval) -> Interval:
        present = (at for at, value in enumerate(self.inputs) if value)
        largest = {at: each.magnitude for at, each in zip(present, inputs, strict=True)}
        weight = (2 ** self.attribute("bits", 4) + largest.get(3, 0)) * largest[2]
        return around_zero(self.attribute("K") * largest[0] * weight + largest.get(5, 0))

    def quantizes(self) -> bool:
        return bool(self.attribute("accuracy_level") == 4)  # The level that means int8.


define("MRotaryEmbedding", LikeFirstInput, _DOMAIN)
_plain("LinearAttention LinearAttentionGate")


@record("GatedAdd GatedRMSNorm", _DOMAIN)
class Gated(LikeFirstInput):
    def axis_map(self, result: ir.Value, axis: int) -> AxisMap:
        need(axis < -1)
        return self.map_broadcast(axis)


@record("MoE", _DOMAIN, chooses_from=2)
class Experts(LikeFirstInput):
    """Each token goes through the few experts that its row of the second input scores highest."""


@record("QMoE", _DOMAIN, block_weights=(2, 3, 5, 6, 11, 12))
class QuantizedExperts(Experts):
    def quantizes(self) -> bool:
        """ONNX Runtime multiplies blocks of 8-bit weights as integers at every level."""
        is_wide = self.attribute("expert_weight_bits") == 8
        return bool(
            self.attribute("block_size") and (is_wide or self.attribute("accuracy_level") == 4)
        )
