"""The transform kernel: both sides of each square patch of an image times a small matrix.

These are the two ends of a Winograd convolution. A unit is one patch, with all its channels.
"""

import functools
import itertools
from collections.abc import Sequence

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.tile import WORD
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import BOOL, FLOAT32
from onnxkiln.compiler.tensor.movement import static
from onnxkiln.compiler.tensor.operations import Patches, Transform
from onnxkiln.engine.plan import SCRATCH_BYTES
from onnxkiln.sizes import dims

# Scratch memory holds a patch's results, and then the addresses of its pixels.
_TABLE_START = SCRATCH_BYTES // 2
MOST_CHANNELS = 2048


def transform_kernel(isa: Isa, transform: Transform, epilogue: Statement) -> Kernel:
    """`epilogue` loops over the images, the rows, the pixels of a row and the channels."""
    code, dtype, matrix = KernelCode(isa), transform.dtype, transform.matrix
    lanes, stored = isa.lanes * WORD // dtype.itemsize, transform.patches.source.dtype
    (image, row, pixel, channel), store = epilogue.loops, epilogue.body
    images, height, width, channels = epilogue.extents
    side, reach = len(matrix), len(matrix[0])
    counts = (images, dims.ceil_divide(height, side), dims.ceil_divide(width, side))
    pitch = code.size(dims.ceil_divide(channels, lanes) * lanes)
    results, table = Memory(code.scratch, dtype), Memory(code.scratch + _TABLE_START)
    patch = expr.loop(dims.product(counts))
    place = layout.unflatten(patch.dim, counts)

    with code.loop(code.end, code.first) as unit:
        emitter = Emitter(code).nested({patch: unit})
        number, down, across = map(emitter.index, place)
        is_direct = code.constant(False, BOOL)
        if direct := transform.direct:
            is_direct = code.memory(direct.chosen)[emitter.index(direct.chosen.offset(place))]
            with code.when(is_direct):
                _list_pixels(emitter, direct.patches, place, reach, table)
                _convolve_directly(code, direct.weights, side, table, results, pitch)
        with code.when(~is_direct):
            _list_pixels(emitter, transform.patches, place, reach, table)
            for inner, at in emitter.sweep(channel, lanes, 0, code.size(channels)):
                pixels = (
                    Memory(table[n], stored).load(at, lanes, inner.mask).to(dtype)
                    for n in range(reach**2)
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


def _convolve_directly(
    code: KernelCode, weights: Tensor, side: int, table: Memory, results: Memory, pitch: Value
) -> None:
    """Compute a patch from the pixels in the table, by two rows and one vector of filters."""
    vectors, taps, _, channels, lanes = static(weights.shape)
    reach, places = side + taps - 1, list(itertools.product(range(2), range(side)))
    with code.loop(vectors) as vector, code.loop(side, step=2) as row:
        sums = [code.variable(code.constant(0, FLOAT32), lanes) for _ in places]
        with code.loop(taps) as dy, code.loop(taps) as dx:
            pixels = [Memory(table[(row + dy + y) * reach + dx + x], FLOAT32) for y, x in places]
            filters = code.memory(weights).at(((vector * taps + dy) * taps + dx) * channels * lanes)
            with code.loop(channels) as channel:
                factor = filters.load(channel * lanes, lanes)
                for total, pixel in zip(sums, pixels, strict=True):
                    total.set(factor.fma(pixel[channel], total.get()))
        for total, (y, x) in zip(sums, places, strict=True):
            results.store(pitch * ((row + y) * side + x) + vector * lanes, total.get())


def _list_pixels(
    emitter: Emitter, patches: Patches, place: dims.Shape, reach: int, table: Memory
) -> None:
    """Fill the table with the address of each pixel of a patch, or of zeros for padding."""
    code = emitter.code
    dy, dx = expr.loops_over((reach, reach))
    offset, exists = patches.pixel(place, (dy.dim, dx.dim))
    with code.loop(reach) as line:
        inner = emitter.nested({dy: line, dx: code.lane_numbers(reach)})
        memory, index = inner.address(patches.source, offset)
        padding = code.memory(patches.zeros).address
        found = (inner.index(exists) > 0).select(memory.at(index).address, padding)
        table.store(line * reach, found.spread(reach))


def _times(matrix: Sequence[Sequence[float]], values: Sequence[Value]) -> list[Value]:
    def combination(factors: Sequence[float]) -> Value:
        terms = sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1)
        return functools.reduce(
            Value.__add__, [value * factor for factor, value in terms if factor]
        )

    return [combination(factors) for factors in matrix]
