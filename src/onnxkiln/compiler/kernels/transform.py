"""The transform kernel: both sides of each square patch of an image times a small matrix.

These are the two ends of a Winograd convolution. A unit is one patch, with all its channels.
"""

import functools
from collections.abc import Sequence

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.operations import Transform
from onnxkiln.engine.plan import SCRATCH_BYTES
from onnxkiln.sizes import dims

# Scratch memory holds a patch's results, and then the addresses of its pixels.
_TABLE_START = SCRATCH_BYTES // 2
MOST_CHANNELS = 2048


def transform_kernel(isa: Isa, transform: Transform, epilogue: Statement) -> Kernel:
    """`epilogue` loops over the images, the rows, the pixels of a row and the channels."""
    code, lanes, matrix = KernelCode(isa), isa.lanes, transform.matrix
    (image, row, pixel, channel), store = epilogue.loops, epilogue.body
    images, height, width, channels = epilogue.extents
    side, reach = len(matrix), len(matrix[0])
    counts = (images, dims.ceil_divide(height, side), dims.ceil_divide(width, side))
    pitch = code.size(dims.ceil_divide(channels, lanes) * lanes)
    results, table = Memory(code.scratch, FLOAT32), Memory(code.scratch + _TABLE_START)
    patch = expr.loop(dims.product(counts))
    place = layout.unflatten(patch.dim, counts)

    with code.loop(code.end, code.first) as unit:
        emitter = Emitter(code).nested({patch: unit})
        number, down, across = map(emitter.index, place)
        _list_pixels(emitter, transform, place, table)
        for inner, at in emitter.sweep(channel, lanes, 0, code.size(channels)):
            pixels = (
                Memory(table[n], FLOAT32).load(at, lanes, inner.mask) for n in range(reach**2)
            )
            lines = [_times(matrix, [next(pixels) for _ in range(reach)]) for _ in range(reach)]
            for x, column in enumerate(zip(*lines, strict=True)):
                for y, result in enumerate(_times(matrix, column)):
                    results.store(pitch * (y * side + x) + at, result)
        with (
            code.loop((code.size(height) - down * side).min(side)) as dy,
            code.loop((code.size(width) - across * side).min(side)) as dx,
        ):
            here = emitter.nested({image: number, row: down * side + dy, pixel: across * side + dx})
            here.hoist(store, channel)
            for inner, at in here.sweep(channel, lanes):
                inner.run(store, results.load(pitch * (dy * side + dx) + at, lanes))

    return code.kernel(
        "winograd", dims.product(counts), transform.size * (6 + cost(store)[0]) // lanes
    )


def _list_pixels(emitter: Emitter, transform: Transform, place: dims.Shape, table: Memory) -> None:
    """Fill the table with the address of each pixel of a patch, or of zeros for padding."""
    code, reach = emitter.code, len(transform.matrix[0])
    source, zeros = transform.sources
    dy, dx = expr.loops_over((reach, reach))
    offset, exists = transform.pixel(place, (dy.dim, dx.dim))
    with code.loop(reach) as line:
        inner = emitter.nested({dy: line, dx: code.lane_numbers(reach)})
        memory, index = inner.address(source, offset)
        padding = code.memory(zeros).address
        found = (inner.index(exists) > 0).select(memory.at(index).address, padding)
        table.store(line * reach, found.spread(reach))


def _times(matrix: Sequence[Sequence[float]], values: Sequence[Value]) -> list[Value]:
    def combination(factors: Sequence[float]) -> Value:
        terms = sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1)
        return functools.reduce(
            Value.__add__, [value * factor for factor, value in terms if factor]
        )

    return [combination(factors) for factors in matrix]
