"""ONNX Runtime's own operators. They have no schema here, and so no shape rules."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from onnxkiln.graph.operators.products import keys_and_values
from onnxkiln.graph.operators.record import Kind, Operator, Role, define, operator, record

_DOMAIN = "com.microsoft"
_WITH_PAST = [*[Role.OTHER] * 3, Role.PAST]
_plain = functools.partial(define, domain=_DOMAIN)
_quantized = functools.partial(_plain, kind=Kind.QUANTIZATION)

_plain("BiasGelu FastGelu FusedConv FusedGemm FusedMatMul Gelu MatMulIntegerToFloat QuickGelu")
_plain("QEmbedLayerNormalization RotaryEmbedding SimplifiedLayerNormalization")
_plain("Attention", roles=_WITH_PAST, caches={1: (4, 3)})
_plain("MultiHeadAttention", roles=_WITH_PAST, caches=keys_and_values(6))
_quantized("DynamicQuantizeLSTM DynamicQuantizeMatMul QGemm QuantizeLinear")
_quantized("QAttention", caches={1: (8, 3)})
_quantized("QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool")
_quantized("QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere")
_quantized("DequantizeLinear", dequantizes=True)


@record("GroupQueryAttention", _DOMAIN, roles=_WITH_PAST, caches=keys_and_values(3))
class GroupQueryAttention(Operator):
    def head_size(self) -> int | None:
        heads: int = self.attribute("kv_num_heads", 0)
        if (source := self.optional(2)) is None:  # Then the queries, keys and values are packed.
            source, heads = self.optional(0), self.attribute("num_heads", 0) + 2 * heads
        maker = None if source is None else source.producer()
        width = None if maker is None else operator(maker).columns()
        return width // heads if width and heads else None


@record("SkipLayerNormalization SkipSimplifiedLayerNormalization", _DOMAIN)
class SkipLayerNormalization(Operator):
    def row_inputs(self) -> Sequence[ir.Value | None]:
        return self.inputs[:2]


@record("EmbedLayerNormalization", _DOMAIN)
class EmbedLayerNormalization(Operator):
    roles = (Role.INDEX, Role.INDEX, *[Role.OTHER] * 6, Role.INDEX)

    def table(self, index: int) -> tuple[ir.Value, int] | None:
        table = self.optional(3 if index else 2)
        return (table, 0) if table and Role.INDEX in self.role(index) else None


@record("GatherBlockQuantized", _DOMAIN, kind=Kind.QUANTIZATION, dequantizes=True)
class GatherBlockQuantized(Operator):
    roles = (Role.OTHER, Role.INDEX, Role.OTHER)

    def table(self, index: int) -> tuple[ir.Value, int] | None:
        return (self.operand(0), self.attribute("gather_axis", 0)) if index == 1 else None


@record("MatMulNBits", _DOMAIN)
class MatMulNBits(Operator):
    def row_inputs(self) -> Sequence[ir.Value | None]:
        return self.inputs[:1]

    def columns(self) -> int | None:
        return int(self.attribute("N", 0)) or None

    def quantizes(self) -> bool:
        return bool(self.attribute("accuracy_level") == 4)  # The level that means int8.
