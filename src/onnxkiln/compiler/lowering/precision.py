"""Float products in the precision that was asked for. Sums and results stay float32."""

from onnxkiln.compiler.lowering.products import Place, once, product
from onnxkiln.compiler.lowering.settings import settings
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import UINT16, UINT32
from onnxkiln.compiler.tensor.layout import Order
from onnxkiln.compiler.tensor.maths import bitcast, cast, equal, where
from onnxkiln.graph.dims import Shape


def float_product(
    left: Tensor,
    right: Tensor,
    batch: Shape,
    rows: Shape,
    place: Place,
    tap_axes: int = 0,
    order: Order | None = None,
) -> Tensor:
    """`products.product` of float32 operands. Only products with weights are narrowed."""
    chosen, node = settings(), scope.current().origin.name
    if chosen.precision == "bf16" and right.fixed and node not in chosen.keep_float32:
        chosen.narrowed[node] = None
        left, right = bfloat16(left), bfloat16(right)
    return product(left, right, batch, rows, place, tap_axes, order)


def bfloat16(x: Tensor) -> Tensor:
    """The upper half of each float, rounded to the nearest and to even."""

    def build() -> Tensor:
        bits = bitcast(x, UINT32)
        rounded = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        return cast(where(equal(x, x), rounded, 0x7FC0), UINT16)

    return once("bfloat16", x, build)
