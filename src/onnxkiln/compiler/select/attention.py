"""Recognises attention in a product of a softmax, however its scores were scaled and masked.

Whatever elementwise work lies between the first product and the softmax is compiled into the
kernel as it stands. Tensors are lazy, so a value on the way that something else reads is simply
computed as well, and the match needs no rules to protect it.
"""

import math
from typing import TypeGuard

from onnxkiln.base.formats import Format
from onnxkiln.compiler.kernels.attention import MOST_FEATURES
from onnxkiln.compiler.kernels.decoding import CHUNK, LARGEST_GROUP, most_queries
from onnxkiln.compiler.select import formats
from onnxkiln.compiler.select.masks import require_hidden
from onnxkiln.compiler.select.products import target_isa
from onnxkiln.compiler.select.scaled import scaled_rows, scaled_values
from onnxkiln.compiler.tensor import expr, layout, scope
from onnxkiln.compiler.tensor.cache import Appended, cache_behind
from onnxkiln.compiler.tensor.core import (
    Computed,
    Elementwise,
    ProductOf,
    SoftmaxOf,
    Tensor,
    View,
    ZeroRows,
)
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32, Expr, Op
from onnxkiln.compiler.tensor.maths import Reduction
from onnxkiln.compiler.tensor.movement import (
    contiguous_along,
    copy,
    expand,
    locate,
    move_axis,
    replaced,
    static,
    stride,
    take,
)
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.operations import Attention, AttentionChunks, Joined, Template
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim, Shape, Symbol

# How many operators may lie between the scores and the softmax.
_LONGEST_CHAIN = 24


class _Declined(Exception):
    pass


def fused_attention(weights: Tensor, values: Tensor, batch: Shape) -> Tensor | None:
    """`weights @ values` as one kernel, if the weights are the softmax of a product."""
    loops = expr.loops_over((dims.product(batch), *weights.shape[-2:]))
    head, *position = (loop.dim for loop in loops)
    source = expand(weights, (*batch, *weights.shape[-2:]))
    index: Shape = (*layout.unflatten(head, batch), *position)
    has_nan_guard = False
    while not isinstance(softmax := source.known_as, SoftmaxOf):
        if isinstance(source, View):
            index, source = tuple(source.place(index)), source.source
        elif (kept := _without_nan_guard(source)) is not None:
            source, has_nan_guard = kept, True
        else:
            return None
    scores, sinks = softmax.scores, None
    if source.shape[-1] == weights.shape[-1] + 1:
        scores, sinks = _without_sinks(scores)
    try:
        if index[-1] != position[-1] or scores.shape[-1] != weights.shape[-1]:
            raise _Declined("the softmax is not along the keys")
        if any(loops[2] in dims.symbols(other) for other in index[:-1]):
            raise _Declined("the softmax is not along the keys")
        values = expand(values, (*batch, *values.shape[-2:]))
        zero_rows = ZeroRows.ALL_NAN if has_nan_guard else softmax.zero_rows
        sinks = None if sinks is None else _sinks_by_head(sinks, index, loops)
        return _build(source.origin, scores, index, loops, values, zero_rows, sinks)
    except _Declined as reason:
        scope.current().report("fused attention", str(reason))
        return None


def _without_nan_guard(x: Tensor) -> Tensor | None:
    """`p`, if `x` is `where(isnan(p), 0, p)`."""
    match x:
        case Elementwise(
            op=Op.SELECT,
            sources=(Elementwise(op=Op.NOT, sources=(Elementwise(op=Op.EQ) as test,)), zero, kept),
        ) if test.sources == (kept, kept) and kept.shape == x.shape:
            if zero.fixed and zero.size == 1 and value(zero).item() == 0:
                return kept
    return None


def _without_sinks(scores: Tensor) -> tuple[Tensor, Tensor | None]:
    """The two parts of scores to which a column of attention sinks was joined."""
    match scores:
        # Softmax subtracts each row's maximum anyway.
        case Elementwise(op=Op.SUB, sources=(x, Reduction() as peak)) if peak.sources == (x,):
            is_by_row = peak.shape == (*x.shape[:-1], 1)
            folds = peak.define((0,) * peak.rank).folds()
            if is_by_row and [fold.op for fold in folds] == [Op.MAX]:
                return _without_sinks(x)
        case Joined(sources=(first, last)) if first.shape[-1] + 1 == scores.shape[-1]:
            return first, last
    return scores, None


def _sinks_by_head(sinks: Tensor, index: Shape, loops: tuple[Symbol, ...]) -> Tensor:
    head, query, _ = loops
    if query in dims.symbols(locate(sinks, (*index[:-1], 0))[1]):
        raise _Declined("each query has a sink of its own")

    def define(at: Shape) -> Expr:
        return expr.Rewriter({head: at[0], query: 0})(sinks.at((*index[:-1], 0)))

    return Computed(FLOAT32, [expr.extent(head)], define, [sinks])


def _build(
    softmax: expr.Origin,
    scores: Tensor,
    index: Shape,
    loops: tuple[Symbol, ...],
    values: Tensor,
    zero_rows: ZeroRows,
    sinks: Tensor | None,
) -> Tensor:
    (left, right), chain = _chain_to_product(scores)
    _, query, key = loops
    product_reads: set[Shape] = set()

    def resolve(read: Expr) -> Expr | None:
        if not isinstance(read, expr.Read):
            return None
        if read.tensor is chain[0]:
            product_reads.add(read.index)
            return expr.Result(FLOAT32)
        if isinstance(read.tensor, Computed) and read.tensor in chain:
            return expr.replace(read.tensor.define(read.index), resolve)
        return read

    score = expr.replace(scores.at(index), resolve)
    if len(product_reads) != 1:
        raise _Declined("the scores are read at more than one place")
    ((*heads, row, column),) = product_reads
    if (
        {query, key} & dims.symbols(*heads)
        or key in dims.symbols(row)
        or query in dims.symbols(column)
    ):
        raise _Declined("the scores are rearranged before the softmax")

    operands, factors = [], []
    for operand, loop, place in ((left, query, row), (move_axis(right, -1, -2), key, column)):
        operand, found = _without_scale(operand)
        operands.append(_by_head(operand, (*heads, place), loops[0], loop, values.shape[:-2]))
        factors += found
    for operand in (operands[0], values):
        if not isinstance(size := operand.shape[-1], int) or not 0 < size <= MOST_FEATURES:
            raise _Declined(f"a head has {size} features, not a fixed number up to {MOST_FEATURES}")
    score = expr.replace(score, _division_as_product)
    scaled: Expr = expr.Result(FLOAT32)
    for factor in factors:
        scaled = expr.apply(Op.MUL, scaled, factor.at([0] * factor.rank))
    score = expr.replace(score, lambda node: scaled if isinstance(node, expr.Result) else None)
    if (start := _window_start(operands[1], values)) != 0:
        require_hidden(score, loops, values.shape[:-2], start)
        loops = (*loops[:2], expr.loop(count := expr.extent(key) - start))
        score = expr.Rewriter({key: start + loops[2].dim})(score)
        operands[1], values = (take(x, x.rank - 2, start, count) for x in (operands[1], values))
    q, k = _in_rows(operands[0]), _in_rows(_as_stored(operands[1]))
    # Values are read down their columns. A copy pays if they are read for as many queries.
    by_head = expr.extent(query) == expr.extent(key) or isinstance(values.anchor, Template)
    v = _in_rows(_as_stored(values), by_head)
    origins = [softmax, *(tensor.origin for tensor in reversed(chain))]
    order = layout.with_fastest(q.order, q.rank - 1)
    chunks = _chunks((q, k, v), loops, score)
    score = expr.replace(score, lambda node: _along_queries(node, loops))
    # A stream's steps must give the same bits with few queries as with many, and few use float32.
    is_streamed = isinstance(locate(k, [0] * k.rank)[0], Appended)
    format_ = formats.attention_format(static(q.shape[-1:])[0], is_decoding=chunks is not None)
    format_ = formats.record(Format.F32 if is_streamed else format_)
    sources: tuple[Tensor, ...] = q, k, v
    if format_ is Format.INT16:
        q, k = (scaled_rows(operand, Operands.INT16) for operand in operands)
        sources = q, k, v, *scaled_values(v)
    return Attention(sources, loops, score, zero_rows, order, origins, chunks, format_, sinks)


def _window_start(*operands: Tensor) -> Dim:
    """The first key that a stream's step reads, if keys or values are a cache with a window."""
    caches = (cache_behind(_as_stored(x)) for x in operands)
    return next((x.window.start for x in caches if x is not None and x.window), 0)


def _chunks(
    operands: tuple[Tensor, Tensor, Tensor], loops: tuple[Symbol, ...], score: Expr
) -> AttentionChunks | None:
    """The work of a run whose queries are too few to fill the tiles, if there can be such a run."""
    heads, queries, keys = map(expr.extent, loops)
    group = math.gcd(*map(_group, operands[1:]))
    few = dims.choose(queries - most_queries(group), 0, queries)
    # The sums of a chunk need room beside the others in the attention kernel's scratch memory.
    features = sum(static([operand.shape[-1] for operand in operands[1:]]))
    if few == 0 or queries == keys or features > MOST_FEATURES:
        return None
    shape = (heads, few, dims.ceil_divide(keys, CHUNK), operands[2].shape[-1] + 2)
    return AttentionChunks(operands, loops, score, shape, group)


def _group(x: Tensor) -> int:
    """How many neighbouring heads of `x` are the same memory."""
    if x.rank < 3 or not isinstance(heads := x.shape[-3], int):
        return 1
    for size in range(min(heads, LARGEST_GROUP), 1, -1):
        if heads % size == 0:
            group, member = expr.loops_over((heads // size, size))
            index = replaced(
                expr.index_of(expr.loops_over(x.shape)), x.rank - 3, group.dim * size + member.dim
            )
            if member not in dims.symbols(locate(x, index)[1]):
                return size
    return 1


def _as_stored(x: Tensor) -> Tensor:
    """The float16 tensor that `x` widens, if any. The kernels widen it as they read it."""
    if isinstance(x, View):
        source = _as_stored(x.source)
        return x if source is x.source else x.over(source)
    if isinstance(x, Elementwise) and x.op is Op.CAST:
        source = _as_stored(x.sources[0])
        if source.dtype == FLOAT16 and x.dtype.kind == "f":
            return source
    return x


def _division_as_product(node: Expr) -> Expr | None:
    """Dividing scores by a number would take longer than their exponentials."""
    match node:
        case expr.Apply(op=Op.DIV, args=(dividend, expr.Number(value=divisor))):
            if node.dtype == FLOAT32 and 1e-30 < abs(divisor) < 1e30:
                return expr.apply(Op.MUL, dividend, expr.constant(1 / divisor, FLOAT32))
    return None


def _chain_to_product(scores: Tensor) -> tuple[ProductOf, list[Tensor]]:
    """The operands of the product behind `scores`, and the tensors from that product on."""
    behind, waiting = {scores}, [scores]
    while waiting and len(behind) < 4 * _LONGEST_CHAIN:
        tensor = waiting.pop(0)
        if isinstance(tensor, Elementwise | View) and not isinstance(tensor.known_as, ProductOf):
            waiting += [source for source in tensor.sources if source not in behind]
            behind.update(tensor.sources)
    ordered = sorted(behind, key=lambda tensor: tensor.serial)
    products = {x: x.known_as for x in ordered if isinstance(x.known_as, ProductOf)}
    if not products:
        raise _Declined("the scores are not elementwise work on a product of activations")
    chain = [max(products, key=lambda tensor: layout.typical(tensor.size))]
    for tensor in ordered:
        if isinstance(tensor, Elementwise | View) and not set(tensor.sources).isdisjoint(chain):
            chain.append(tensor)
    if len(chain) > _LONGEST_CHAIN:
        raise _Declined(f"more than {_LONGEST_CHAIN} operators lie before the softmax")
    return products[chain[0]], chain


def _along_queries(read: Expr, loops: tuple[Symbol, ...]) -> Expr | None:
    """Read a mask that differs by query and key from a copy that suits the kernel's lanes."""
    if not isinstance(read, expr.Read):
        return None
    mask, (_, query, key) = read.tensor, loops
    if _is_made_of_smaller_masks(mask, dims.product(map(expr.extent, loops))):
        # A copy of it would be read only once, and so be fused away again, leaving gathers.
        return expr.replace(mask.define(read.index), lambda node: _along_queries(node, loops))
    axes = [axis for axis, at in enumerate(read.index) if query in dims.symbols(at)]
    formula = isinstance(mask, Computed) and not mask.sources
    if len(axes) != 1 or key not in read.symbols or formula or stride(mask, axes[0]) == 0:
        return read
    (axis,), lanes = axes, target_isa().lanes
    if read.index[axis] != query.dim:
        return scope.cached(contiguous_along)(mask, axis).at(read.index)
    index = replaced(read.index, axis, query.dim // lanes)
    return _by_vectors(mask, axis).at((*index, query.dim % lanes))


def _is_made_of_smaller_masks(mask: Tensor, scores: Dim) -> TypeGuard[Elementwise]:
    if not isinstance(mask, Elementwise) or mask.size != scores or mask.fixed:
        return False
    return all(source.fixed or source.size != scores for source in mask.sources)


@scope.cached
def _by_vectors(x: Tensor, axis: int) -> Tensor:
    """A copy in which `axis` counts vectors, whose lanes are a new last axis.

    One vector's keys then lie together. A whole row apart, they would fall in one set of the cache.
    """
    lanes, length = target_isa().lanes, x.shape[axis]
    shape = (*replaced(x.shape, axis, dims.ceil_divide(length, lanes)), lanes)

    def place(index: Shape) -> Shape:
        return replaced(index[:-1], axis, dims.minimum(index[axis] * lanes + index[-1], length - 1))

    return copy(View(x, shape, place), tuple(range(len(shape))))


def _without_scale(x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Take off a single factor, which can be applied to the scores without a pass of its own."""
    if isinstance(x, View):
        source, factors = _without_scale(x.source)
        return (x.over(source), factors) if factors else (x, [])
    if isinstance(x, Elementwise) and x.op == Op.MUL and not isinstance(x.anchor, Template):
        for rest, factor in (x.sources, x.sources[::-1]):
            if factor.size == 1 and rest.shape == x.shape:
                return rest, [factor]
    return x, []


def _by_head(x: Tensor, place: Shape, head: Symbol, position: Symbol, batch: Shape) -> Tensor:
    """`x[*place]` as a tensor of `[*batch, position, feature]`."""
    shape = (*batch, expr.extent(position), x.shape[-1])
    if x.shape == shape and place == (*layout.unflatten(head.dim, batch), position.dim):
        return x

    def locate(index: Shape) -> Shape:
        at = dims.substitution({head: layout.flatten(index[:-2], batch), position: index[-2]})
        return (*map(at, place), index[-1])

    return View(x, shape, locate, x.order if x.rank == len(shape) else None)


def _in_rows(x: Tensor, by_head: bool = False) -> Tensor:
    """`x` with neighbouring features and evenly spaced positions.

    With `by_head`, each head's positions lie together. Far apart, they fall in a few sets of the
    cache. That layout costs nothing where a product's epilogue can write it.
    """
    pitch = stride(x, -2)
    if by_head and pitch != x.shape[-1]:
        return copy(x, tuple(range(x.rank)))
    return x if pitch is not None and (x.shape[-1] == 1 or stride(x, -1) == 1) else copy(x)
