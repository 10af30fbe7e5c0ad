"""The chain kernel: a depthwise convolution with the products before and after it, line by line.

The wide images between the layers are never stored whole. Only the few lines that the next layer
still needs are kept, in a ring buffer in scratch memory, so they stay in the L2 cache. A call
starts by recomputing the lines that its first window shares with the line before, unless the same
thread has just made that one. Lines too long for scratch memory are stored in the whole tensors,
where two threads may write the same values.
"""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from onnxkiln.compiler.kernels.depthwise import DepthwiseWriter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.product import ProductWriter, blocking_of
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.operations import Depthwise, Product
from onnxkiln.engine.plan import ALIGNMENT, SCRATCH_BYTES, SCRATCH_KEPT
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape

# The layers' own sums and tables end before the lines start, for windows of up to this many taps.
MOST_CHAINED_TAPS = 49
_LINES_START = SCRATCH_BYTES // 2 + 4096
_LINES_BYTES = SCRATCH_BYTES // 2 - 8192


class Layer(NamedTuple):
    template: Tensor | None
    epilogue: Statement
    target: Tensor


class _Ring(NamedTuple):
    """A stored image of which only the last `lines` lines are kept."""

    tensor: Tensor
    lines: Dim
    width: Dim
    channels: int

    def offset(self, line: Dim, within: Dim) -> Dim:
        return line % dims.maximum(self.lines, 1) * self.width * self.channels + within

    @property
    def nbytes(self) -> Dim:
        used = self.lines * self.width * self.channels * self.tensor.dtype.itemsize
        return dims.ceil_divide(used, ALIGNMENT) * ALIGNMENT


def chain_kernel(isa: Isa, layers: Sequence[Layer]) -> Kernel:
    """`layers` are a depthwise convolution and its neighbours. Each reads only the one before."""
    code = KernelCode(isa)
    at = next(n for n, layer in enumerate(layers) if isinstance(layer.template, Depthwise))
    depthwise, epilogue, target = layers[at]
    assert isinstance(depthwise, Depthwise)
    (window,), (images, height, width, _) = depthwise.outer, depthwise.shape
    channels = depthwise.channels
    source_height, reach = depthwise.input_shape[1], (window.size - 1) * window.dilation + 1
    rings = [
        _Ring(layers[0].target, reach, depthwise.input_shape[2], channels) if at else None,
        _Ring(target, 1, width, channels) if at + 1 < len(layers) else None,
    ]
    before, after = _place(code, rings, (images * source_height, images * height))

    expand = before and _by_line(code, layers[0], depthwise.input_shape[:-1], writes=before)
    project = after and _by_line(code, layers[-1], depthwise.shape[:-1], reads=after)
    middle = DepthwiseWriter(
        code,
        depthwise if before is None else _reading(depthwise, before),
        epilogue if after is None else _writing(epilogue, after),
    )

    # A unit has enough lines that at most half of what it expands is recomputed.
    band = max((reach - window.stride) // window.stride, 1) if expand else 1
    # The frame and the last unit of this thread's previous call, and where its ring ended.
    kept = Memory(code.scratch + SCRATCH_KEPT)
    continues = kept[0].equals(code.frames[0]) & kept[1].equals(code.first)
    lines, expanded = images * height, code.variable(continues.select(kept[2], 0))
    with code.loop((code.end * band).min(code.size(lines)), code.first * band) as line:
        if expand:
            rows = code.size(source_height)
            image, top = line // code.size(height) * rows, line % code.size(height) * window.stride
            top = top - code.size(window.before)
            end = image + (top + reach).min(rows)
            with code.loop(end, (image + top.max(0)).max(expanded.get())) as needed:
                _write_line(expand, needed)
            expanded.set(end.max(expanded.get()))
        _write_line(middle, line)
        if project:
            _write_line(project, line)
    kept[0], kept[1], kept[2] = code.frames[0], code.end, expanded.get()

    writers = [writer for writer in (expand, middle, project) if writer]
    return code.kernel(
        "chain",
        dims.ceil_divide(lines, band),
        sum(writer.cost for writer in writers),
        frozenset(writer.tile for writer in (expand, project) if writer),
        flops=sum(writer.flops for writer in writers),
    )


def _place(code: KernelCode, rings: Sequence[_Ring | None], whole: Shape) -> list[_Ring | None]:
    """Put the rings in scratch memory if they fit, and otherwise give them all their lines."""
    fits = dims.is_less(sum(ring.nbytes for ring in rings if ring), _LINES_BYTES + 1)
    placed: list[_Ring | None] = []
    address = code.scratch + _LINES_START
    for ring, lines in zip(rings, whole, strict=True):
        placed.append(ring and ring._replace(lines=dims.choose(fits, ring.lines, lines)))
        if ring:
            own = address if fits == 1 else code.memory(ring.tensor).address
            code.relocated[ring.tensor] = (code.size(fits) > 0).select(address, own)
            address = address + code.size(ring.nbytes)
    return placed


def _write_line(writer: ProductWriter | DepthwiseWriter, line: Value) -> None:
    units = writer.code.size(writer.units_a_line)
    writer.write(line * units, (line + 1) * units)


def _reading(depthwise: Depthwise, ring: _Ring) -> Depthwise:
    def line(row: Shape, tap: Shape) -> tuple[Dim, Dim]:
        number = row[0] * depthwise.input_shape[1] + depthwise.outer[0].position(row[1], tap[0])
        return ring.offset(number, 0), depthwise.line(row, tap)[1]

    changed = copy.copy(depthwise)
    changed.line = line
    return changed


def _writing(epilogue: Statement, ring: _Ring) -> Statement:
    """`epilogue` loops over lines, pixels and channels."""
    line, *within = expr.index_of(epilogue.loops)
    offset = ring.offset(line, layout.flatten(within, epilogue.extents[1:]))
    body = expr.rebuilt(epilogue.body, epilogue.body.args, (offset,))
    return dataclasses.replace(epilogue, body=body)


def _by_line(
    code: KernelCode,
    layer: Layer,
    pixels: Shape,
    reads: _Ring | None = None,
    writes: _Ring | None = None,
) -> ProductWriter:
    """The layer's product, with the lines of its `pixels` as a batch that shares the weights."""
    product, epilogue, _ = layer
    assert isinstance(product, Product)
    alone, (images, height, width) = (0,) * len(product.batch), pixels

    def left(line: Shape, pixel: Shape, tap: Shape) -> tuple[Dim, Dim]:
        if reads is None:
            return product.left(alone, (*line, *pixel), tap)
        return reads.offset(line[0] * height + line[1], pixel[0] * reads.channels), 1

    lined = copy.copy(product)
    lined.batch, lined.rows = (images, height), (width,)
    lined.left, lined.right = left, lambda _: product.right(alone)
    line, pixel = expr.loops_over((images * height, width))
    batch, row, _ = epilogue.loops
    epilogue = epilogue.replacing([batch, row], [line, pixel], (0, line.dim * width + pixel.dim))
    epilogue = epilogue if writes is None else _writing(epilogue, writes)
    return ProductWriter(code, lined, epilogue, blocking_of(code.isa, product))
