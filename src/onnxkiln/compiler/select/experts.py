"""Builds the products of a mixture of experts, which read only the experts that are chosen.

Each pair of a token and one of its experts gets a row. The rows are sorted by expert into groups of
one height, and a group is one item of a product's batch, which chooses its matrix. There is room
for the most groups that any routing needs, so no size depends on the data.
"""

from onnxkiln.base.formats import Format
from onnxkiln.compiler.select import formats
from onnxkiln.compiler.select.blocks import BlockWeights, block_product, int8_block_product
from onnxkiln.compiler.select.products import Geometry, product
from onnxkiln.compiler.tensor import expr
from onnxkiln.compiler.tensor.core import Computed, Tensor
from onnxkiln.compiler.tensor.expr import INT32, INT64, Expr, Op
from onnxkiln.compiler.tensor.maths import cast, equal, generate, minimum, positions, reduce, scalar
from onnxkiln.compiler.tensor.movement import full, reshape, row_major, unsqueeze
from onnxkiln.compiler.tensor.operations import Assembly, Choices, Piece
from onnxkiln.compiler.tensor.routines import Scan, Total
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Shape

# A whole number of tiles for every microkernel. Taller groups would waste more rows on padding.
_TALLEST_GROUP = 24


class Routing:
    """`chosen` is `[token, choice]`: the numbers of each token's experts, all below `experts`."""

    def __init__(self, chosen: Tensor, experts: int) -> None:
        pairs, choices = chosen.size, chosen.shape[1]
        height = dims.clamp(dims.ceil_divide(pairs, experts), 1, _TALLEST_GROUP)
        groups = dims.minimum(pairs, (pairs + experts * (height - 1)) // height)
        self.experts, self.shape = experts, (groups, height)

        flat = reshape(chosen, [pairs])
        hits = cast(equal(unsqueeze(flat, 1), positions([1, experts], 1)), INT32)
        earlier = Scan(hits, (1, pairs, experts), Total.SUM, exclusive=True)
        counts = reshape(cast(reduce(Op.ADD, hits, [0]), INT64), [experts])
        own_groups = (counts + scalar(height - 1)) / scalar(height)
        ends = Scan(own_groups, (1, experts, 1), Total.SUM)
        first_rows = (ends - own_groups) * scalar(height)

        def row_of(pair: Shape) -> Expr:
            expert = flat.at(pair).lookup
            rank = expr.apply(Op.CAST, earlier.at((*pair, expert)), dtype=INT64)
            return expr.apply(Op.ADD, first_rows.at([expert]), rank)

        self._rows = rows = Computed(INT64, [pairs], row_of, [flat, earlier, first_rows])
        rows.kept = True
        self._choices = choices
        # A row that no pair has repeats the first token, and its result is never read.
        pieces = [
            Piece(full([groups * height], 0, INT64), lambda at: at),
            Piece(generate([pairs], lambda at: at[0] // choices), lambda at: (rows.at(at).lookup,)),
        ]
        self._tokens = Assembly(INT64, [groups * height], pieces, None)
        passed = cast(unsqueeze(ends, 0) <= positions([groups, 1], 0), INT64)
        numbers = reshape(reduce(Op.ADD, passed, [1]), [groups])
        self._geometry = Geometry(
            (groups,),
            (height,),
            lambda group, row, _: (*group, *row),
            choices=Choices(row_major(numbers), experts),
        )
        self._of_group = minimum(numbers, experts - 1)

    def dispatch(self, x: Tensor) -> Tensor:
        """From `[token, feature]` to `[group, row, feature]`."""
        tokens, height = self._tokens, self.shape[1]
        return Computed(
            x.dtype,
            (*self.shape, x.shape[1]),
            lambda at: x.at((tokens.at([at[0] * height + at[1]]).lookup, at[2])),
            [x, tokens],
        )

    def collect(self, y: Tensor) -> Tensor:
        """From `[group, row, feature]` to `[token, choice, feature]`."""
        flat, rows = reshape(y, [dims.product(self.shape), y.shape[2]]), self._rows
        return Computed(
            y.dtype,
            (rows.size // self._choices, self._choices, y.shape[2]),
            lambda at: flat.at((rows.at([at[0] * self._choices + at[1]]).lookup, at[2])),
            [flat, rows],
        )

    def by_group(self, x: Tensor) -> Tensor:
        """From `[expert, feature]` to `[group, 1, feature]`."""
        experts = self._of_group
        return Computed(
            x.dtype,
            (self.shape[0], 1, x.shape[1]),
            lambda at: x.at((experts.at(at[:1]).lookup, at[2])),
            [x, experts],
        )

    def multiply(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Each group by its expert's matrix, of `[expert, depth, column]` floats."""
        if weights.fixed and formats.record(formats.expert_format()) is Format.INT8_BLOCKS:
            return int8_block_product(rows, weights, self._geometry)
        return product(rows, weights, self._geometry)

    def multiply_packed(self, rows: Tensor, weights: BlockWeights, allows_int8: bool) -> Tensor:
        """`allows_int8` says that the model itself asks for 8-bit activations."""
        in_integers = allows_int8 or formats.record(formats.expert_format()) is Format.INT8_BLOCKS
        return block_product(rows, weights, self._geometry, in_integers)
