"""Element types. float16 is a storage type: arithmetic on it happens in float32."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import DType
from onnxkiln.compiler.tensor.core import Constant, Tensor
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, INT8
from onnxkiln.compiler.tensor.maths import cast

SUPPORTED = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
)


class TensorList(Tensor):
    """A sequence of tensors. It exists only while lowering, and only sequence operators get one."""

    def __init__(self, dtype: DType, items: Sequence[Tensor]) -> None:
        if any(isinstance(item, TensorList) or item.dtype != dtype for item in items):
            raise ModelError(f"a sequence of {dtype} tensors can hold nothing else")
        super().__init__(dtype, [len(items)])
        self.items = tuple(items)


def supported(dtype: DType) -> DType:
    if dtype not in SUPPORTED:
        raise UnsupportedError(f"type {dtype} is not supported")
    return dtype


def of_kind(x: Tensor, kinds: str) -> Tensor:
    """`x`, which must be of one of these kinds of element, as NumPy spells them."""
    if x.dtype.kind not in kinds:
        raise ModelError(f"an input of type {x.dtype} is not valid")
    return x


def element_type(code: int) -> DType:
    """The type that an attribute such as Cast's `to` names."""
    try:
        return supported(ir.DataType(code).numpy())
    except (TypeError, ValueError):
        raise UnsupportedError(f"type number {code} is not supported") from None


def small_integers(weight: ir.Value) -> Tensor | None:
    """A weight of 2- or 4-bit integers, signed or not, as int8."""
    stored = weight.const_value
    if stored is None or weight.is_graph_input():
        return None
    if not stored.dtype.is_integer() or stored.dtype.bitwidth >= 8:
        return None
    return Constant(INT8, stored.shape.numpy(), lambda: stored.numpy().astype(INT8))


def widened(x: Tensor) -> Tensor:
    return cast(x, FLOAT32) if x.dtype == FLOAT16 else x
