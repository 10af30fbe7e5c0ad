"""The transposing copy: its source and its destination are contiguous along different loops.

It moves a square of vectors at a time, so that each cache line is read once and written once.
"""

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.values import transposed
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.sizes import dims

_SQUARES_A_UNIT = 16


def transpose_kernel(isa: Isa, statement: Statement) -> Kernel | None:
    """None unless the statement is such a copy, of 32-bit elements and with long enough loops."""
    store, lanes = statement.body, isa.lanes
    if not isinstance(store, expr.Store) or not isinstance(load := store.value, expr.Load):
        return None
    offsets = load.offset, store.offset
    if statement.is_serial or load.dtype.itemsize != 4 or expr.DATA in dims.symbols(*offsets):
        return None
    slopes = {
        loop: [line[0] for offset in offsets if (line := dims.linear(offset, loop))]
        for loop in statement.loops
        if layout.typical(expr.extent(loop)) >= lanes
    }
    even = {loop: s for loop, s in slopes.items() if len(s) == 2 and all(map(expr.is_uniform, s))}
    row = next((loop for loop, s in even.items() if s[0] == 1 and s[1] != 1), None)
    column = next((loop for loop, s in even.items() if s[1] == 1 and s[0] not in (0, 1)), None)
    if row is None or column is None:
        return None

    others = [loop for loop in statement.loops if loop not in (row, column)]
    statement = Statement((*others, row, column), store).flattened(others)
    store = statement.body
    assert isinstance(store, expr.Store) and isinstance(store.value, expr.Load)
    planes, rows, columns = statement.extents
    bands = dims.ceil_divide(rows, lanes)
    blocks = dims.ceil_divide(columns, lanes * _SQUARES_A_UNIT)
    corner = dims.substitution({row: 0, column: 0})

    code = KernelCode(isa)
    height, width = code.size(rows), code.size(columns)
    load_step, store_step = code.size(even[column][0]), code.size(even[row][1])
    with code.loop(code.end, code.first) as unit:
        emitter = Emitter(code).nested({statement.loops[0]: unit // code.size(bands * blocks)})
        x, y = (
            (located := emitter.address(each.tensor, corner(each.offset)))[0].at(located[1])
            for each in (store.value, store)
        )
        top = unit % code.size(bands) * lanes
        first = unit // code.size(bands) % code.size(blocks) * (lanes * _SQUARES_A_UNIT)
        end = (first + lanes * _SQUARES_A_UNIT).min(width)
        is_large = (height >= lanes) & (width >= lanes)
        with code.when(is_large), code.loop(end, first, lanes) as start:
            # A square at an edge moves back inside, and writes some elements a second time.
            down, along = top.min(height - lanes), start.min(width - lanes)
            square = [x.load((along + n) * load_step + down, lanes) for n in range(lanes)]
            for n, vector in enumerate(transposed(square)):
                y.store((down + n) * store_step + along, vector)
        bottom = is_large.select(top, (top + lanes).min(height))
        with (
            code.loop(bottom, top) as down,
            code.loop(end, first) as along,
        ):  # For small planes.
            y[down * store_step + along] = x[along * load_step + down]
    return code.kernel("map", planes * bands * blocks, planes * rows * columns // 4)
