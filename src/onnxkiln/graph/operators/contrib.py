"""ONNX Runtime's own operators. They have no schema here, and so no shape rules."""

import functools

import onnx_ir as ir

from onnxkiln.graph.operators.record import Kind, Operator, Role, define, record

_DOMAIN = "com.microsoft"
_plain = functools.partial(define, domain=_DOMAIN)
_quantized = functools.partial(_plain, kind=Kind.QUANTIZATION)

_plain("BiasGelu FastGelu FusedConv FusedGemm FusedMatMul Gelu MatMulIntegerToFloat QuickGelu")
_plain("QEmbedLayerNormalization RotaryEmbedding SimplifiedLayerNormalization")
_plain("SkipLayerNormalization SkipSimplifiedLayerNormalization")
_plain("Attention GroupQueryAttention MultiHeadAttention", roles=[*[Role.OTHER] * 3, Role.PAST])
_quantized("DynamicQuantizeLSTM DynamicQuantizeMatMul QAttention QGemm QuantizeLinear")
_quantized("QLinearAdd QLinearAveragePool QLinearConcat QLinearGlobalAveragePool")
_quantized("QLinearLeakyRelu QLinearMul QLinearSigmoid QLinearSoftmax QLinearWhere")
_quantized("DequantizeLinear", dequantizes=True)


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
    def quantizes(self) -> bool:
        return bool(self.attribute("accuracy_level") == 4)  # The level that means int8.
