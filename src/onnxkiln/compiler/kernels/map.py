"""The map kernel: any chain of elementwise operators, rearrangements and reductions.

Its units are the rows of the innermost loop, cut into blocks if they are long. A reduction that is
the same along a row, such as a LayerNorm's mean, is computed once before it.
"""

from onnxkiln.compiler.kernels.emitter import SHORTEST_VECTOR_LOOP, Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.expr import Expr
from onnxkiln.graph import dims
from onnxkiln.graph.dims import Symbol

# Elements in a unit: enough to hide the cost of starting one, few enough to share out evenly.
_BLOCK = 2048
_BLOCK_OF_FOLDS = 64


def map_kernel(isa: Isa, statement: Statement) -> Kernel:
    statement = statement.without_divisions().with_long_inner_loop()
    if not statement.loops:
        statement = statement.flattened([])
    statement = statement.flattened(statement.loops[:-1])
    (row, column), (rows, columns), store = statement.loops, statement.extents, statement.store
    folds = [node for node in store.walk() if node.op == "fold"]
    shared = any(fold.symbols <= {row, expr.DATA} | _sizes(fold) for fold in folds)
    block = _BLOCK_OF_FOLDS if folds else _BLOCK
    blocks = 1 if shared or statement.is_serial else dims.ceil_divide(columns, block)
    lanes = isa.lanes if _is_worth_vectors(statement, folds) else 1

    code = KernelCode(isa)
    first, end = (0, code.size(rows)) if statement.is_serial else (code.first, code.end)
    with code.loop(end, first) as unit:
        emitter = Emitter(code).nested({row: unit // code.size(blocks)})
        emitter.hoist(store, column)
        start = unit % code.size(blocks) * block
        stop = code.size(columns) if blocks == 1 else (start + block).min(code.size(columns))
        for inner, _ in emitter.sweep(column, lanes, start, stop):
            inner.run(store)

    units = dims.choose(rows * columns, 1 if statement.is_serial else rows * blocks, 0)
    each_element, each_row = cost(store, column)
    template = "reduce" if folds else "map"
    return code.kernel(template, units, rows * (columns * each_element + each_row) // 16)


def _sizes(node: Expr) -> set[Symbol]:
    return {symbol for symbol in node.symbols if symbol.extent is None}


def _is_worth_vectors(statement: Statement, folds: list[Expr]) -> bool:
    """Whether to vectorize along the row. If not, any reduction is vectorized instead."""
    column = statement.loops[-1]
    if dims.at_most(expr.extent(column), SHORTEST_VECTOR_LOOP - 1):
        return False
    if statement.is_serial:
        return _slope(statement.store, column) == 1
    return not any(
        _slope(load, fold.data[1]) == 1 and _slope(load, column) not in (0, 1)
        for fold in folds
        for load in fold.walk()
        if load.op == "load"
    )


def _slope(access: Expr, index: Symbol) -> dims.Dim | None:
    line = dims.linear(access.dims[0], index)
    return line[0] if line else None
