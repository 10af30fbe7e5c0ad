"""Families of standard operators that behave alike."""


def _family(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Each element of the result comes from the same element of the first input.
UNARY = _family(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu Erf
    Exp Floor Gelu HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal
    Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh
    ThresholdedRelu"""
)

# Element by element, over inputs that are broadcast together.
BROADCASTING = _family(
    """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less
    LessOrEqual Max Mean Min Mod Mul Or PRelu Pow Sub Sum Where Xor"""
)

# Others whose first result has the shape of their first input.
SHAPE_KEEPING = _family(
    """BatchNormalization Bernoulli CumSum DequantizeLinear Dropout GroupNormalization Hardmax
    InstanceNormalization LRN LayerNormalization LogSoftmax LpNormalization
    MeanVarianceNormalization QuantizeLinear RMSNormalization RandomNormalLike RandomUniformLike
    ReverseSequence RotaryEmbedding Scatter ScatterElements ScatterND Softmax Trilu"""
)

REDUCTIONS = _family(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare"""
)

# They change the shape, and leave the elements in their order.
RESHAPING = _family("Flatten Reshape Squeeze Unsqueeze")

RANDOM = _family(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
)

# The opset that introduced each operator that fusions make. The native compiler takes them at any.
FUSED_SINCE = {"LayerNormalization": 17, "Gelu": 20, "RMSNormalization": 23}
