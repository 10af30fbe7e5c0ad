"""Element types. float16 and the narrow types are storage types: arithmetic is in wider ones."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import Array, DType
from onnxkiln.compiler.lowering.narrow import WIDE, Narrow, rounded
from onnxkiln.compiler.tensor.core import Constant, Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, STRING
from onnxkiln.compiler.tensor.maths import cast
from onnxkiln.compiler.tensor.strings import convert, string_constant

SUPPORTED = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"])
).union(WIDE)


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
        raise ModelError(
            f"an input of type {'string' if x.dtype == STRING else x.dtype} is not valid"
        )
    return x


def stored_type(code: int) -> DType:
    """The type that an attribute such as Cast's `to` names."""
    try:
        return STRING if code == ir.DataType.STRING else supported(ir.DataType(code).numpy())
    except (TypeError, ValueError):
        raise UnsupportedError(f"type number {code} is not supported") from None


def element_type(code: int) -> DType:
    """Likewise, with the type that holds its numbers in place of a narrow one."""
    return WIDE.get(stored_type(code), stored_type(code))


def texts_of(stored: ir.TensorProtocol) -> Array:
    texts = stored.string_data() if isinstance(stored, ir.StringTensor) else stored.numpy()
    return np.array(texts, object).reshape(stored.shape.numpy())


def weight(stored: ir.TensorProtocol) -> Tensor:
    if stored.dtype == ir.DataType.STRING:
        return string_constant(texts_of(stored))
    dtype = supported(stored.dtype.numpy())
    if dtype not in WIDE:
        return constant(stored.numpy(), dtype)
    wide = WIDE[dtype]
    return Narrow(dtype, Constant(wide, stored.shape.numpy(), lambda: stored.numpy().astype(wide)))


def converted(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """`cast`, from and to storage types and strings too."""
    if x.dtype == dtype:
        return x
    x = x.values if isinstance(x, Narrow) else x
    return rounded(x, dtype, saturate, round_mode) if dtype in WIDE else convert(x, dtype)


def widened(x: Tensor) -> Tensor:
    if isinstance(x, Narrow):
        return x.values
    return cast(x, FLOAT32) if x.dtype == FLOAT16 else x


def restored(x: Tensor, dtype: DType) -> Tensor:
    """Undo `widened`. Only in floats of 16 bits can arithmetic have left something to round."""
    return converted(x, dtype) if dtype.itemsize == 2 else Narrow(dtype, x)


def wide_type(dtype: DType) -> DType:
    return FLOAT32 if dtype == FLOAT16 else WIDE.get(dtype, dtype)
