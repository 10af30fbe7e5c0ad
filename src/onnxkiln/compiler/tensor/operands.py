"""The pairs of operand types that a product can have. Each selects a microkernel."""

import enum


class Operands(enum.Enum):
    F32 = "float32"
    # Weights that a 16-bit type holds exactly are stored in it, and widened as they are read.
    F32_BY_F16 = "float32 by float16"
    F32_BY_BF16 = "float32 by bfloat16"
    F64 = "float64"
    BF16 = "bfloat16"  # NumPy has no such type, so its tensors are uint16. The sums are float32.
    INT16 = "16-bit integer"  # The sums are int32, and wrap around.
    INT8 = "8-bit integer"  # `Isa.left_bytes` by int8. The sums are int32.
    # The same, with weights whose neighbouring pairs keep the sum of two products within int16.
    INT8_SMALL_PAIRS = "8-bit integer with small pairs"
