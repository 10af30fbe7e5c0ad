"""Kernels that go through their input in order: CumSum's running totals, and NonZero."""

import contextlib
import math
from collections.abc import Iterator

from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.llvm import maths
from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.tensor.expr import BOOL, INT32, INT64
from onnxkiln.compiler.tensor.routines import Scan, Total, TrueIndices
from onnxkiln.sizes import dims

_COLUMNS_A_UNIT = 1024
_FEWEST_VECTOR_COLUMNS = 6


def vectors(code: Code, stop: Value, start: Number = 0) -> Iterator[tuple[Value, Value | None]]:
    """Yields the index in a loop over whole vectors, and then that of the rest with its mask."""
    lanes = code.isa.lanes
    rest = (stop - start).max(0) % lanes
    with code.loop(stop - rest, start, lanes) as index:
        yield index, None
    with code.when(rest > 0):
        yield stop - rest, code.lane_numbers(lanes, INT32) < rest.to(INT32)


@contextlib.contextmanager
def true_lanes(code: Code, test: Value) -> Iterator[Value]:
    """A loop over the numbers of the lanes in which `test` holds."""
    packed = code.emit(f"bitcast {test} to i{test.lanes}", INT64).name
    bits = code.variable(code.emit(f"zext i{test.lanes} {packed} to i64", INT64))
    with code.repeat() as leave_if:
        left = bits.get()
        leave_if(left.equals(0))
        bits.set(left & (left - 1))
        yield code.call("llvm.cttz.i64", left, code.constant(True, BOOL), returns=INT64)


def scan_kernel(isa: Isa, scan: Scan) -> Kernel:
    """A unit is a block of columns of one plane. Few columns go one by one, many in vectors."""
    code = KernelCode(isa)
    outer, length, inner = scan.extents
    blocks = dims.ceil_divide(inner, _COLUMNS_A_UNIT)
    rows, columns = code.size(length), code.size(inner)
    step = -columns if scan.reverse else columns
    nothing = code.constant(scan.total.value, scan.dtype)
    with code.loop(code.end, code.first) as unit:
        left = unit % code.size(blocks) * _COLUMNS_A_UNIT
        width = (columns - left).min(_COLUMNS_A_UNIT)
        top = unit // code.size(blocks) * rows + (rows - 1 if scan.reverse else 0)
        x, y = (code.memory(each).at(top * columns + left) for each in (*scan.sources, scan))
        with code.when(width < _FEWEST_VECTOR_COLUMNS), code.loop(width) as column:
            total = code.variable(nothing)
            with code.loop(rows) as row:
                before, at = total.get(), row * step + column
                total.set(_joined(scan.total, before, x[at]))
                y[at] = before if scan.exclusive else total.get()
        with code.when(width >= _FEWEST_VECTOR_COLUMNS):
            for at, mask in vectors(code, width):
                y.store(
                    at,
                    nothing.spread(isa.lanes) if scan.exclusive else x.load(at, isa.lanes, mask),
                    mask,
                )
            with code.loop(rows, 1) as row:
                above, here = y.at((row - 1) * step), y.at(row * step)
                terms = x.at((row - int(scan.exclusive)) * step)
                for at, mask in vectors(code, width):
                    before, term = (each.load(at, isa.lanes, mask) for each in (above, terms))
                    here.store(at, _joined(scan.total, before, term), mask)
    units = dims.choose(scan.size, outer * blocks, 0)
    return code.kernel("scan", units, outer * length * (4 + inner // 2))


def _joined(total: Total, a: Value, b: Value) -> Value:
    if total is not Total.LOG_SUM_EXP:
        return a + b if total is Total.SUM else a * b
    rise = maths.function("log1p", maths.function("exp", -abs(a - b)))
    return a.equals(b).select(a + math.log(2), a.max(b) + rise)


def true_indices_kernel(isa: Isa, found: TrueIndices) -> Kernel:
    """A unit is a block of elements. An index is split into axes once for each row with a hit."""
    code = KernelCode(isa)
    mask, ends = map(code.memory, found.sources)
    result, count = code.memory(found), code.size(found.shape[1])
    *outer, length = map(code.size, found.extents)
    size = dims.product(found.extents)
    with code.loop(code.end, code.first) as block:
        written = code.variable((block > 0).select(ends[(block - 1).max(0)], 0))
        row_start, row_end, *row = (code.variable(0) for _ in range(2 + len(outer)))
        start = block * found.BLOCK
        for at, lanes in vectors(code, (start + found.BLOCK).min(code.size(size)), start):
            with true_lanes(code, mask.load(at, isa.lanes, lanes)) as lane:
                with code.when(at + lane >= row_end.get()):
                    rest = (at + lane) // length
                    row_start.set(rest * length)
                    row_end.set(rest * length + length)
                    for place, extent in zip(reversed(row), reversed(outer), strict=True):
                        place.set(rest % extent)
                        rest //= extent
                column = written.get()
                index = [*(place.get() for place in row), at + lane - row_start.get()]
                for axis, position in enumerate(index):
                    result[count * axis + column] = position
                written.set(column + 1)
    units = dims.choose(found.shape[1], dims.ceil_divide(size, found.BLOCK), 0)
    return code.kernel("nonzero", units, size // 8 + 4 * found.size)
