"""The map kernel: any chain of elementwise operators, rearrangements and reductions.

Its units are the rows of the innermost loop, cut into blocks if they are long. A reduction that is
the same along a row, such as a LayerNorm's mean, is computed once before it.
"""

from onnxkiln.compiler.kernels.emitter import SHORTEST_VECTOR_LOOP, Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.kernels.transpose import transpose_kernel
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.expr import Expr, MathFunction, Rewriter
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Symbol

# Elements in a unit: enough to hide its overhead, and few enough to balance the threads.
_BLOCK = 2048
_BLOCK_OF_FOLDS = 64
_MOST_WIDE_NODES = 16  # A longer formula would not have registers for several vectors.
_ROW_COST = 32  # In sixteenths of a cycle.


def map_kernel(isa: Isa, statement: Statement) -> Kernel:
    statement = statement.without_divisions().with_long_inner_loop()
    if (transposing := transpose_kernel(isa, statement)) is not None:
        return transposing
    statement, short = _without_short_loop(statement)
    statement = _in_three_loops(statement)
    (plane, row, column), store = statement.loops, statement.body
    planes, rows, columns = statement.extents
    folds = store.folds()
    shared = any(fold.symbols <= {plane, row, expr.DATA} | _sizes(fold) for fold in folds)
    block = _BLOCK_OF_FOLDS if folds else _BLOCK
    blocks = 1 if shared or statement.is_serial else dims.ceil_divide(columns, block)
    lanes = isa.lanes if _is_worth_vectors(statement, folds) else 1
    if lanes > 1 and short.extent == 1 and not statement.is_serial:
        lanes *= _vectors_at_once(statement, folds, lanes)

    copies = [Rewriter({short: turn})(store) for turn in range(layout.typical(expr.extent(short)))]
    interleaved = len(copies) > 1 and lanes > 1 and _slope(store, short) == 1

    code = KernelCode(isa)
    units, per_plane = planes * rows * blocks, code.size(rows * blocks)
    first, end = (
        (code.constant(0), code.size(units)) if statement.is_serial else (code.first, code.end)
    )
    with code.loop((end - 1) // per_plane + 1, first // per_plane) as number:
        in_plane, skipped = Emitter(code).nested({plane: number}), number * per_plane
        for copy in copies:
            in_plane.hoist(copy, row, column)
        with code.loop((end - skipped).min(per_plane), (first - skipped).max(0)) as unit:
            in_row = in_plane.nested({row: unit // code.size(blocks)})
            for copy in copies:
                in_row.hoist(copy, column)
            start = 0 if blocks == 1 else unit % code.size(blocks) * block
            stop = None if blocks == 1 else (code.value(start) + block).min(code.size(columns))
            for inner, _ in in_row.sweep(column, lanes, start, stop):
                if interleaved:
                    inner.run_interleaved([c for c in copies if isinstance(c, expr.Store)])
                else:
                    for copy in copies:
                        inner.run(copy)

    units = dims.choose(planes * rows * columns, 1 if statement.is_serial else units, 0)
    each_element, each_row = cost(store, column)
    cycles = planes * rows * (len(copies) * (columns * each_element + each_row) + _ROW_COST) // 16
    return code.kernel("reduce" if folds else "map", units, cycles)


def _without_short_loop(statement: Statement) -> tuple[Statement, Symbol]:
    """Take out an innermost loop that is too short for vectors, such as one over three colours.

    It is unrolled, and the loop around it is vectorized instead.
    """
    if len(statement.loops) > 1 and not statement.is_serial:
        *outer, short = statement.loops
        rest = Statement(tuple(outer), statement.body).with_long_inner_loop()
        if (
            short.extent in range(2, SHORTEST_VECTOR_LOOP)
            and _slope(rest.body, rest.loops[-1]) == short.extent
            and _is_worth_vectors(rest, rest.body.folds())
        ):
            return rest, short
    return statement, expr.loop(1)


def _in_three_loops(statement: Statement) -> Statement:
    """Keep the two inner loops, and make one of the rest. Only that one needs divisions."""
    while len(statement.loops) < 2:
        statement = statement.flattened([])
    return statement.flattened(statement.loops[:-2])


def _sizes(node: Expr) -> set[Symbol]:
    return {symbol for symbol in node.symbols if symbol.extent is None}


def _is_worth_vectors(statement: Statement, folds: list[expr.Fold]) -> bool:
    """Whether to vectorize along the row. If not, any reduction is vectorized instead."""
    column = statement.loops[-1]
    if dims.at_most(expr.extent(column), SHORTEST_VECTOR_LOOP - 1):
        return False
    if statement.is_serial:
        return _slope(statement.body, column) == 1
    return not any(
        _slope(load, fold.index) == 1 and _slope(load, column) not in (0, 1)
        for fold in folds
        if not dims.at_most(expr.extent(fold.index), SHORTEST_VECTOR_LOOP - 1)
        for load in fold.walk()
        if isinstance(load, expr.Load)
    )


def _vectors_at_once(statement: Statement, folds: list[expr.Fold], lanes: int) -> int:
    """Several vectors hide the latency of a sum or a polynomial, and bytes need four to fill one.

    Only whole groups are taken, since a mask would cost more than they save.
    """
    column, nodes = statement.loops[-1], list(statement.body.walk())
    varying = [node for node in nodes if column in node.symbols]
    accesses = (node for node in varying if isinstance(node, expr.Load | expr.Store))
    if any(_slope(access, column) != 1 for access in accesses) or len(varying) > _MOST_WIDE_NODES:
        return 1
    is_long = any(
        isinstance(node, expr.Apply) and isinstance(node.op, MathFunction) for node in varying
    )
    most = 2 if is_long else 1
    if any(column in fold.symbols for fold in folds) or all(x.dtype.itemsize == 1 for x in varying):
        most = 2 if is_long else 4
    return next(
        n for n in (4, 2, 1) if n == 1 or (n <= most and expr.extent(column) % (n * lanes) == 0)
    )


def _slope(access: Expr, index: Symbol) -> dims.Dim | None:
    line = dims.linear(access.dims[0], index)
    return line[0] if line else None
