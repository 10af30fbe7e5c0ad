"""Determinants, by Gaussian elimination with partial pivoting in float64. A unit is one matrix."""

from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.scan import vectors
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT64
from onnxkiln.compiler.tensor.routines import Pivots


def pivots_kernel(isa: Isa, pivots: Pivots) -> Kernel:
    code, lanes = KernelCode(isa), isa.lanes
    side = code.size(pivots.side)
    with code.loop(code.end, code.first) as number:
        given = code.memory(pivots.sources[0]).at(number * side * side)
        matrix = code.memory(pivots).at(number * side * side)
        for at, mask in vectors(code, side * side):
            matrix.store(at, given.load(at, lanes, mask).to(FLOAT64), mask)
        with code.loop(side) as step:
            # Whole vectors also go over some finished columns, which nothing reads again.
            top, start = matrix.at(step * side), step // lanes * lanes
            best = _largest_row(matrix, side, step)
            with code.when(best > step):
                other = matrix.at(best * side)
                for at, mask in vectors(code, side, start):  # Negating one row keeps the sign.
                    upper, lower = top.load(at, lanes, mask), other.load(at, lanes, mask)
                    top.store(at, -lower, mask)
                    other.store(at, upper, mask)
            pivot = top[step]
            with code.when(~pivot.equals(0)), code.loop(side, step + 1) as below:
                row = matrix.at(below * side)
                factor = row[step] / pivot
                for at, mask in vectors(code, side, start):
                    row.store(
                        at, row.load(at, lanes, mask) - top.load(at, lanes, mask) * factor, mask
                    )
    return code.kernel("determinant", pivots.shape[0], pivots.size * (pivots.side // 8 + 8))


def _largest_row(matrix: Memory, side: Value, step: Value) -> Value:
    """The row, from `step` on, with the largest magnitude in that column, or else with a NaN."""
    code = side.code
    best, largest = code.variable(step), code.variable(abs(matrix[step * side + step]))
    with code.loop(side, step + 1) as row:
        size = abs(matrix[row * side + step])
        is_better = (size > largest.get()) | ~size.equals(size)
        best.set(is_better.select(row, best.get()))
        largest.set(is_better.select(size, largest.get()))
    return best.get()
