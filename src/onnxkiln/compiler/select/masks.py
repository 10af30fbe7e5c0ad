"""Which keys an attention's mask hides, whatever their products with the queries are.

The formulas here are written out down to the model's inputs. So layers with the same mask get the
very same expression, however each of them spells it, and share one guard.
"""

from typing import NamedTuple

from onnxkiln.compiler.tensor import expr, layout, scope
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import BOOL, INT32, Expr, Op
from onnxkiln.compiler.tensor.maths import Reduction, maximum, reduce
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.compiler.tensor.sizes import size
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape, Symbol

# Only a score within a tenth of overflowing could make up for a mask below the first of these. One
# between the two, such as float16's lowest number, leaves a large enough score its weight.
_HIDDEN, _LOWERED = -1e37, -1e4
_DEEPEST = 60  # A mask is a few operators deep. What lies deeper is read as it is stored.


class Mask(NamedTuple):
    loops: tuple[Symbol, ...]  # Over the axes of the batch, the queries and the keys.
    hidden: Expr  # True where the key gets no weight, provided that another is not `lowered`.
    lowered: Expr

    @property
    def own_key(self) -> Dim:
        """The queries are the last positions."""
        queries, keys = map(expr.extent, self.loops[-2:])
        return keys - queries + self.loops[-2].dim


def mask_of(score: Expr, loops: tuple[Symbol, ...], batch: Shape) -> Mask:
    """`score` and `loops` are as in `operations.Attention`."""
    head, query, key = loops
    shared = scope.cached(expr.loops_over)((*batch, expr.extent(query), expr.extent(key)))
    *leading, row, column = expr.index_of(shared)
    score = expr.Rewriter({head: layout.flatten(leading, batch), query: row, key: column})(score)
    return Mask(shared, _is_below(score, _HIDDEN), _is_below(score, _LOWERED))


def require_hidden(score: Expr, loops: tuple[Symbol, ...], batch: Shape, start: Dim) -> None:
    """Guard that the keys before `start` can be left out."""
    _require_hidden(mask_of(score, loops, batch), start)


@scope.cached
def _require_hidden(mask: Mask, start: Dim) -> None:
    *outer, key = mask.loops
    queries, keys = map(expr.extent, mask.loops[-2:])
    guards().ordered(start + queries, keys, "a step needs {} keys, but has {}")
    # Most masks are the same for all heads.
    used = mask.hidden.symbols | mask.lowered.symbols | {outer[-1]}
    shape = [expr.extent(loop) if loop in used else 1 for loop in outer]
    reads = (node for test in (mask.hidden, mask.lowered) for node in test.walk())
    sources = [*dict.fromkeys(node.tensor for node in reads if isinstance(node, expr.Read))]

    def count(test: Expr, index: Shape, place: Dim) -> Expr:
        at = dict(zip(outer, index, strict=True))
        test = expr.Rewriter(at | {key: dims.substitution(at)(place)})(test)
        return expr.apply(Op.CAST, test, dtype=INT32)

    shown = expr.apply(Op.NOT, mask.hidden)
    sees_earlier = Reduction(
        Op.MAX, INT32, shape, (start,), lambda index, at: count(shown, index, at[0]), sources
    )
    # A query that is padding sees no key, and a finite mask then spreads its weight over them all.
    sees_none = Computed(
        INT32, shape, lambda index: count(mask.lowered, index, mask.own_key), sources
    )
    faults = size(reduce(Op.MAX, maximum(sees_earlier, sees_none), range(len(shape))))
    message = "the mask does not keep this step within the sliding window, which starts at {}"
    guards().require(dims.choose(start, dims.is_less(faults, 1), 1), message, start)


def _is_below(score: Expr, level: float) -> Expr:
    """True where a mask puts the score below the level."""
    never = expr.constant(False, BOOL)
    match score:
        case _ if expr.RESULT not in score.symbols:
            if isinstance(score := _written_out(score, _DEEPEST), expr.Number):
                return expr.constant(score.value <= level, BOOL)
            return expr.apply(Op.LE, score, expr.constant(level, score.dtype))
        case expr.Apply(op=Op.ADD, args=terms):
            tests = [test for term in terms if (test := _is_below(term, level)) is not never]
            return expr.apply(Op.OR, *tests) if len(tests) == 2 else next(iter(tests), never)
        case expr.Apply(op=Op.SELECT, args=(test, yes, no)) if expr.RESULT not in test.symbols:
            test = _written_out(test, _DEEPEST)
            return expr.apply(Op.SELECT, test, _is_below(yes, level), _is_below(no, level))
    return never


@scope.cached
def _written_out(root: Expr, depth: int) -> Expr:
    def formula(node: Expr) -> Expr | None:
        if not isinstance(node, expr.Read):
            return None
        tensor: Tensor = node.tensor
        if tensor.fixed:
            return expr.constant(value(tensor).item(), tensor.dtype) if tensor.size == 1 else node
        if depth and isinstance(tensor, Computed) and not isinstance(tensor, Reduction):
            return _written_out(tensor.define(node.index), depth - 1)
        return node

    return expr.replace(root, formula)
