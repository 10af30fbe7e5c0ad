"""Tensors that have no formula for an element, and need a step of their own in the plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxkiln.base.formats import Format
from onnxkiln.base.specs import DType
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Computed, Tensor, ZeroRows
from onnxkiln.compiler.tensor.expr import BOOL, FLOAT32, INT32, Expr, Op, Origin
from onnxkiln.compiler.tensor.layout import AxisOrder
from onnxkiln.compiler.tensor.operands import Operands
from onnxkiln.compiler.tensor.scaled import ScaleGroup
from onnxkiln.graph.operators.shape_rules import Window
from onnxkiln.sizes.dims import Dim, Shape, Symbol, product


@dataclass(frozen=True, eq=False)
class Piece:
    """Each element of `value` goes to the index `place` gives.

    `combine` is None if no two elements go to one place. Otherwise they are written one after
    another, and it is the operator that joins an element to what is there.
    """

    value: Tensor
    place: Callable[[Shape], Sequence[Dim]]
    combine: Op | None = None


class Assembly(Tensor):
    """A tensor written piece by piece, in order. The pieces must cover it."""

    def __init__(
        self, dtype: DType, shape: Sequence[Dim], pieces: Sequence[Piece], order: AxisOrder | None
    ) -> None:
        super().__init__(dtype, shape, order, [piece.value for piece in pieces])
        self.pieces = pieces


class Joined(Computed):
    """An assembly that also has a formula, so that a kernel can read its pieces in passing."""

    def __init__(
        self,
        dtype: DType,
        shape: Sequence[Dim],
        define: Callable[[Shape], Expr],
        pieces: Sequence[Piece],
        order: AxisOrder,
    ) -> None:
        super().__init__(dtype, shape, define, [piece.value for piece in pieces], order)
        self.pieces = pieces


class Template(Tensor):
    """A tensor made by a kernel template that can apply an epilogue to what it computes.

    Its `sources` are the tensors that the template reads from memory. The epilogue loops over
    `epilogue_extents`, which hold the elements in row-major order.
    """

    epilogue_extents: Shape


class BlockFormat(NamedTuple):
    """Weights that are `(level - zero) * scale`, with a zero and a scale for each block of depth.

    A panel is a series of rows with one element for each of its columns. The first row holds a
    float32 factor of all the column's scales. Then each block has rows of levels in 32-bit words,
    lowest bits first, a row of scales, and a row of zeros. A panel ends on a whole row of words.
    """

    bits: int
    block: int
    scales: DType
    zeros: DType | None  # None if all are `middle`, and so not stored.

    @property
    def middle(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def per_byte(self) -> int:
        return 8 // self.bits

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def scales_at(self) -> int:
        return self.block // self.per_byte

    @property
    def zeros_at(self) -> int:
        return self.scales_at + self.scales.itemsize

    @property
    def block_bytes(self) -> int:
        return self.zeros_at + (0 if self.zeros is None else self.zeros.itemsize)

    def column_bytes(self, blocks: int) -> int:
        return 4 + blocks * self.block_bytes

    def level_words(self, activations: DType) -> int:
        """How many words the levels of a block of `QuantizedRows` take, if stored in this type."""
        return self.block * activations.itemsize // 4


class QuantizedRows(Tensor):
    """`[..., block, word]`: the rows of `x` in 8 bits, to be multiplied by weights in `form`.

    A block is its levels, stored as `levels`, its scale, and the sum of its levels times
    `-form.middle`. If `rotated`, each block is first multiplied by a Hadamard matrix, which spreads
    an outlier over all of it.
    """

    def __init__(self, x: Tensor, form: BlockFormat, levels: DType, rotated: bool) -> None:
        shape = (*x.shape[:-1], x.shape[-1] // form.block, form.level_words(levels) + 2)
        super().__init__(INT32, shape, None, [x])
        self.form, self.levels, self.rotated = form, levels, rotated


class Embedding(Computed):
    """Rows of a table that is made from `parts`. They are `rows`, unless the table gets `tied`.

    `tied` gives an element of the table from the packed weights of a product.
    """

    def __init__(self, rows: Tensor, row: Callable[[Shape], Dim], parts: Sequence[Tensor]) -> None:
        self.parts = parts
        self.tied: Callable[[Dim, Dim], Expr] | None = None

        def define(at: Shape) -> Expr:
            return rows.at(at) if self.tied is None else self.tied(row(at[:-1]), at[-1])

        super().__init__(rows.dtype, rows.shape, define, [rows], rows.order)


class Choices(NamedTuple):
    """Which of the `matrices` each item of a product's batch is multiplied by.

    `numbers` is a row-major int64 vector. An item whose number is too high is skipped, and its part
    of the result is undefined.
    """

    numbers: Tensor
    matrices: int


class Product(Template):
    """`out[batch, row, column]`, summed over taps and depth: a matrix product or a convolution.

    `depth` counts steps of the microkernel for these `operands`. `left` takes a batch, row and tap
    index. It gives where that row starts in the first source, and a formula that is positive unless
    the row is padding. Padding is read from the third source. `right` takes a batch index, and
    gives where its panels start in the second source: `[panel, tap, depth, width, element]`.
    With `choices`, the panels of all the matrices follow one another there.
    """

    group: ScaleGroup | None = None  # If the rows are `ScaledRows`. A step is then a whole group.
    choices: Choices | None = None

    def __init__(
        self,
        operands: Operands,
        dtype: DType,
        batch: Shape,
        rows: Shape,
        columns: Dim,
        taps: tuple[int, ...],
        depth: Dim,
        width: int,
        left: Callable[[Shape, Shape, Shape], tuple[Dim, Dim]],
        right: Callable[[Shape], Dim],
        sources: tuple[Tensor, Tensor, Tensor],
        order: AxisOrder | None = None,
    ) -> None:
        super().__init__(dtype, (*batch, *rows, columns), order, sources)
        self.epilogue_extents = (product(batch), product(rows), columns)
        self.operands, self.batch, self.rows, self.columns = operands, batch, rows, columns
        self.taps, self.depth, self.width, self.left, self.right = taps, depth, width, left, right

    def choosing(self, choices: Choices | None) -> Product:
        if choices is not None:
            self.choices, self.sources = choices, (*self.sources, choices.numbers)
        return self


class PackedProduct(Product):
    """Rows times weights that are laid out as `form` says.

    The rows are float32, or else `QuantizedRows`, and then depth is counted in blocks.
    """

    form: BlockFormat


class Depthwise(Template):
    """`out[*row, pixel, channel]`, a convolution in which channels do not mix.

    The last window slides along the pixels, and the others have `taps`. `line` gives, for a
    row and a tap index, where a line of pixels starts in the first source, and a formula that is
    positive unless it is padding. The second source holds `[*taps, window, channel]` weights, with
    the channels padded to whole vectors, and the third one pixel of zeros. The input may be 8-bit
    levels. Then that pixel holds their zero point, which is subtracted unless they are `centred`.
    """

    def __init__(
        self,
        input_shape: Shape,
        windows: Sequence[Window],
        channels: int,
        line: Callable[[Shape, Shape], tuple[Dim, Dim]],
        pixel_stride: Dim,
        sources: tuple[Tensor, Tensor, Tensor],
        centred: bool,
    ) -> None:
        *self.outer, self.window = windows
        rows = (input_shape[0], *(window.count for window in self.outer))
        super().__init__(FLOAT32, (*rows, self.window.count, channels), None, sources)
        self.epilogue_extents = (product(rows), self.window.count, channels)
        self.input_shape, self.channels, self.line = input_shape, channels, line
        self.pixel_stride, self.centred = pixel_stride, centred
        self.taps = tuple(window.size for window in self.outer)


class Patches(NamedTuple):
    """The square patches of an image.

    `pixel` gives, for the index of a patch and one within it, where a pixel starts in `source`, and
    a formula that is positive unless it is padding. Padding is read from `zeros`.
    """

    source: Tensor
    zeros: Tensor
    pixel: Callable[[Shape, Shape], tuple[Dim, Dim]]


class DirectPatches(NamedTuple):
    """Where `chosen[image, row, column]` holds, a patch is the plain convolution of its input.

    `weights` are `[vector of filters, tap row, tap column, channel, lane]`.
    """

    chosen: Tensor
    patches: Patches
    weights: Tensor


class Transform(Template):
    """`[image, row, pixel, channel]` in square patches, each `matrix @ patch @ matrix.T`.

    The source is converted to `dtype` first. Integers wrap around.
    """

    def __init__(
        self,
        dtype: DType,
        shape: Shape,
        matrix: Sequence[Sequence[float]],
        patches: Patches,
        direct: DirectPatches | None = None,
    ) -> None:
        sources = [patches.source, patches.zeros]
        if direct:
            sources += [direct.chosen, direct.patches.source, direct.patches.zeros, direct.weights]
        super().__init__(dtype, shape, None, sources)
        self.epilogue_extents, self.matrix = shape, matrix
        self.patches, self.direct = patches, direct


class AttentionChunks(Tensor):
    """`[head, query, chunk, feature]`: attention over each chunk of the keys, not yet normalized.

    Two more features hold the chunk's greatest score and its total weight. The operands and the
    score are as in `Attention`. Each `group` of neighbouring heads has the same keys and values.
    """

    def __init__(
        self,
        operands: tuple[Tensor, Tensor, Tensor],
        loops: tuple[Symbol, ...],
        score: Expr,
        shape: Shape,
        group: int,
    ) -> None:
        super().__init__(FLOAT32, shape, None, operands)
        self.loops, self.score, self.group = loops, score, group


class Attention(Tensor):
    """`softmax(score(q @ k.T)) @ v`, over operands that share their leading axes.

    Operands are `[..., position, feature]`, with neighbouring features and evenly spaced
    positions. `score` is in terms of the raw product and of `loops`: the leading axes as one, the
    query and the key. Keys and values may be float16. In a run in which `chunks` has queries, the
    result is joined from it. Otherwise the operands of both products are rounded as `format` says.
    In int16, queries and keys come as `ScaledRows`, and the two `scaled_values` follow the values.

    `sinks` has a score for each head, which takes its share of the softmax but has no value.
    """

    def __init__(
        self,
        operands: tuple[Tensor, ...],
        loops: tuple[Symbol, ...],
        score: Expr,
        zero_rows: ZeroRows,
        order: AxisOrder,
        origins: Sequence[Origin],
        chunks: AttentionChunks | None,
        format_: Format,
        sinks: Tensor | None,
    ) -> None:
        query, _, value, *_ = operands
        super().__init__(FLOAT32, (*query.shape[:-1], value.shape[-1]), order, operands)
        self.loops, self.score, self.zero_rows, self.origins = loops, score, zero_rows, origins
        self.chunks, self.format, self.sinks = chunks, format_, sinks


class Operation(Tensor):
    """A step that is no kernel. It is no value either: its `results` are.

    Its `sources` are stored before it runs. The sizes in `defines` are known once it has.
    """

    def __init__(self, sources: Sequence[Tensor], defines: Sequence[Symbol] = ()) -> None:
        super().__init__(BOOL, (), None, sources)
        self.defines = tuple(defines)
        self.results: list[Result] = []
        if defines:
            scope.current().definitions.append(self)

    def add_result(self, dtype: DType, shape: Sequence[Dim]) -> Tensor:
        self.results.append(Result(dtype, shape, None, [self]))
        return self.results[-1]


class Result(Tensor):
    """A row-major tensor in memory that an operation provides."""


class Measure(Operation):
    """Reads the elements of a small int64 tensor as sizes."""


class HostCall(Operation):
    """Calls a NumPy function of the engine. `shapes` are those of its row-major sources."""

    def __init__(
        self,
        function: str,
        sources: Sequence[Tensor],
        shapes: Sequence[Shape | None],
        attributes: Mapping[str, Any],
        defines: Sequence[Symbol],
    ) -> None:
        super().__init__(sources, defines)
        self.function, self.shapes, self.attributes = function, shapes, attributes


@dataclass(frozen=True, eq=False)
class Block:
    """A subgraph. Each of its `results` is row-major, and is made inside it for this purpose."""

    scope: scope.Scope
    results: Sequence[Tensor]
    # The values that it gives to the sizes that its operation defines.
    sizes: Mapping[Symbol, Dim]


class Branch(Operation):
    """Runs the first block if `test` is positive and the second if not, and takes its results."""

    def __init__(self, test: Dim, blocks: tuple[Block, Block]) -> None:
        super().__init__((), tuple(blocks[0].sizes))
        self.test, self.blocks = test, blocks


class Carried(Tensor):
    """Row-major memory that a loop fills before each turn of its body."""


class Repeat(Operation):
    """Runs `body` while `counter < limit` and `going` is positive.

    `start` gives the first values of `going` and of the sizes that change from turn to turn, and
    the body gives the next ones. The sources fill `carried` for the first turn, and the body's
    first results for the next. Its other results are stacked, one for each turn.
    """

    def __init__(
        self,
        counter: Symbol,
        limit: Dim,
        going: Symbol,
        start: Mapping[Symbol, Dim],
        sources: Sequence[Tensor],
        carried: Sequence[Carried],
        body: Block,
    ) -> None:
        super().__init__(sources, (counter, *start))
        self.counter, self.limit, self.going, self.start = counter, limit, going, start
        self.carried, self.body = carried, body
