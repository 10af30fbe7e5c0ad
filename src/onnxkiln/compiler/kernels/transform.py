"""The transform kernel: both sides of each square patch of an image times a small matrix.

These are the two ends of a Winograd convolution. A unit is one patch, with all its channels.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.tile import WORD
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import BOOL, FLOAT32, Expr
from onnxkiln.compiler.tensor.integer_winograd import Matrix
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
    channel, channels = epilogue.loops[-1], epilogue.extents[-1]
    side, reach = len(matrix), len(matrix[0])
    counts = patch_counts(epilogue.extents, side)
    pitch = code.size(dims.ceil_divide(channels, lanes) * lanes)
    results, table = Memory(code.scratch, dtype), Memory(code.scratch + _TABLE_START)
    patch = expr.loop(dims.product(counts))
    place = layout.unflatten(patch.dim, counts)

    with code.loop(code.end, code.first) as unit:
        emitter = Emitter(code).nested({patch: unit})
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
                for pixel, result in both_sides(matrix, pixels):
                    results.store(pitch * pixel + at, result)
        for here, store, number in finish_patch(emitter, epilogue, place, side):
            for inner, at in here.sweep(channel, lanes):
                inner.run(store, results.load(pitch * number + at, lanes))

    cycles = transform.size * (6 + cost(epilogue.body)[0]) // lanes
    return code.kernel("winograd", dims.product(counts), cycles)


def patch_counts(shape: dims.Shape, side: int) -> dims.Shape:
    """How many images there are, and how many patches cover one, down and across."""
    images, height, width, _ = shape
    return images, dims.ceil_divide(height, side), dims.ceil_divide(width, side)


def finish_patch(
    emitter: Emitter, epilogue: Statement, place: dims.Shape, side: int
) -> Iterator[tuple[Emitter, Expr, Value]]:
    """Loop over the pixels of a patch that lie inside the image.

    Yields an emitter, the epilogue's store for a pixel's channels, and its number in the patch.
    """
    code, (*outer, channel), (_, height, width, _) = emitter.code, epilogue.loops, epilogue.extents
    image, down, across, dy, dx = loops = expr.loops_over(
        (*patch_counts(epilogue.extents, side), side, side)
    )
    pixel = image.dim, down.dim * side + dy.dim, across.dim * side + dx.dim
    store = epilogue.replacing(outer, loops, pixel).body
    emitter = emitter.nested(dict(zip(loops, map(emitter.index, place), strict=False)))
    emitter.hoist(store, dy, dx, channel)
    with (
        code.loop(emitter.index(height - down.dim * side).min(side)) as y,
        code.loop(emitter.index(width - across.dim * side).min(side)) as x,
    ):
        here = emitter.nested({dy: y, dx: x})
        here.hoist(store, channel)
        yield here, store, y * side + x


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


def both_sides(matrix: Matrix, patch: Iterator[Value]) -> Iterator[tuple[int, Value]]:
    """The elements of `matrix @ patch @ matrix.T`, each with its row-major position."""
    side, reach = len(matrix), len(matrix[0])
    lines = [times(matrix, [next(patch) for _ in range(reach)]) for _ in range(reach)]
    for x, column in enumerate(zip(*lines, strict=True)):
        for y, result in enumerate(times(matrix, column)):
            yield y * side + x, result


def times(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    """Floats take an FMA a term. Integers have none, so they share what sums they can."""
    if values[0].dtype.kind == "f":
        return [_combination(factors, values) for factors in matrix]
    rows, terms = [list(factors) for factors in matrix], list(values)
    # The columns for the points p and -p need only the sum and the difference of their values.
    for a, b in itertools.combinations(range(len(terms)), 2):
        if len(rows) > 1 and all(abs(row[a]) == abs(row[b]) for row in rows):
            terms[a], terms[b] = terms[a] + terms[b], terms[a] - terms[b]
            for row in rows:
                row[a], row[b] = (row[a], 0) if row[a] == row[b] else (0, row[a])
    # The rows for those points have the same even and odd parts, and LLVM computes each once.
    return [
        _sum([_signed_combination(row[first::2], terms[first::2]) for first in (0, 1)])
        for row in rows
    ]


def _combination(factors: Sequence[float], values: Sequence[Value]) -> Value:
    terms = sorted(zip(factors, values, strict=True), key=lambda term: term[0] != 1)
    return functools.reduce(Value.__add__, [value * factor for factor, value in terms if factor])


def _signed_combination(factors: Sequence[float], values: Sequence[Value]) -> Value | None:
    """Factors that differ only in their sign give the same sum, or its negation."""
    if not any(factors):
        return None
    if [factor for factor in factors if factor][-1] > 0:
        return _combination(factors, values)
    return -_combination([-factor for factor in factors], values)


def _sum(parts: Sequence[Value | None]) -> Value:
    return functools.reduce(Value.__add__, [part for part in parts if part is not None])
