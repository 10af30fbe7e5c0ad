"""Tensors whose elements depend on one another, so that each kind needs a kernel of its own."""

import enum
from collections.abc import Sequence

from onnxkiln.base.specs import DType
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT64, INT64
from onnxkiln.compiler.tensor.movement import row_major, static
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim

# A kernel that needs working memory of any size has this many sets of it, and so of threads.
MOST_WORKERS = 16


class Routine(Tensor):
    """A row-major tensor made by a kernel that reads its operands from row-major memory."""

    def __init__(self, dtype: DType, shape: Sequence[Dim], operands: Sequence[Tensor]) -> None:
        super().__init__(dtype, shape, None, [row_major(x) for x in operands])


class Total(enum.Enum):
    """How a scan joins an element to those before it. The value is the total of nothing."""

    SUM = 0.0
    PRODUCT = 1.0
    LOG_SUM_EXP = float("-inf")


class Scan(Routine):
    """Running totals along the middle axis of `x`, seen as `[outer, length, inner]`."""

    def __init__(
        self,
        x: Tensor,
        extents: tuple[Dim, Dim, Dim],
        total: Total,
        exclusive: bool = False,
        reverse: bool = False,
    ) -> None:
        super().__init__(x.dtype, x.shape, [x])
        self.extents, self.total, self.exclusive, self.reverse = extents, total, exclusive, reverse


class TopIndices(Routine):
    """The places of the `count` best elements along the last axis, the best first.

    NaN is above every number, and of equal elements the first is the better.
    """

    def __init__(self, x: Tensor, count: Dim, largest: bool) -> None:
        super().__init__(INT64, (*x.shape[:-1], count), [x])
        self.length, self.largest = x.shape[-1], largest


class TrueIndices(Routine):
    """`[axis, count]`: the index of each true element of `mask`, in row-major order.

    `ends` says how many are true up to the end of each `BLOCK` of elements.
    """

    BLOCK = 4096

    def __init__(self, mask: Tensor, ends: Tensor, count: Dim) -> None:
        super().__init__(INT64, (mask.rank, count), [mask, ends])
        self.extents = mask.shape


class Survivors(Routine):
    """Greedy non-maximum suppression of `[image, box, 4]` boxes by `[image, class, box]` scores.

    For each image and class there is a row: a count, and room for the numbers of `most` boxes.
    After the rows comes working memory for each of the `workers` among which they are shared out.
    `limits` are the most overlap and, if there is one, the score to exceed.
    """

    def __init__(
        self, boxes: Tensor, scores: Tensor, limits: Sequence[Tensor], most: Dim, centred: bool
    ) -> None:
        self.images, self.classes, self.boxes = scores.shape
        self.most, self.centred = most, centred
        rows = self.images * self.classes
        self.workers = dims.minimum(rows, MOST_WORKERS)
        # A heap of all boxes, and the four sides and the area of those that are kept.
        self.result_words, self.working_words = rows * (1 + most), self.boxes + 3 * most
        words = self.result_words + self.workers * self.working_words
        super().__init__(INT64, [words], [boxes, scores, *limits])


class PooledRegions(Routine):
    """`[region, row, column, channel]`: bilinear samples of channels-last images, pooled in bins.

    `corners` are `[region, 4]`: top, left, height and width, in pixels. `images` must be valid.
    With no number of `samples` along a side of a bin, there is one for each pixel that it spans.
    """

    def __init__(
        self,
        x: Tensor,
        corners: Tensor,
        images: Tensor,
        bins: tuple[int, int],
        samples: int,
        average: bool,
    ) -> None:
        super().__init__(x.dtype, (images.size, *bins, x.shape[-1]), [x, corners, images])
        self.image_shape, self.bins, self.samples, self.average = (
            x.shape[1:3],
            bins,
            samples,
            average,
        )


class Fourier(Routine):
    """The first `kept` bins of each of `[signal, sample, 1 or 2]`, cut or padded to `length`.

    The result is `[signal, 2, bin]` in float64, and after it comes working memory for each of the
    `workers`. Each table is `[2, n]`. `roots` are those of unity for a power of two. If that is
    more than `length`, the transform is Bluestein's: a convolution with the conjugate of `chirp`,
    whose spectrum, divided by its length, is `response`.
    """

    def __init__(
        self, x: Tensor, length: Dim, kept: Dim, roots: Tensor, chirp: Tensor, response: Tensor
    ) -> None:
        self.signals, self.given, self.parts = x.shape
        self.length, self.kept, self.padded = length, kept, roots.shape[1]
        self.workers = dims.minimum(self.signals, MOST_WORKERS)
        self.result_size = self.signals * 2 * kept
        size = self.result_size + self.workers * 4 * self.padded
        super().__init__(FLOAT64, [size], [x, roots, chirp, response])


class Pivots(Routine):
    """`[matrix, row, column]` in float64. Each diagonal's product is that matrix's determinant."""

    def __init__(self, x: Tensor) -> None:
        self.side = x.shape[-1]
        super().__init__(FLOAT64, (dims.product(x.shape[:-2]), self.side, self.side), [x])


class Recurrence(Routine):
    """Linear attention: a matrix of state for each head, which each position updates and reads.

        state = decay * state
        state += outer(key, rate * (value - key @ state))    With no rates: outer(key, value).
        result = query @ state

    `query`, `key`, `value` and `decays` are `[batch, position, head, feature]`, where the decays
    have one feature or those of a key. `rates` are `[batch, position, head]`, and `state` is
    `[batch, head, key feature, value feature]`. Heads are those of the values. The queries and the
    keys may have fewer, which neighbours then share, and the queries may have more.

    The result is `[batch, position, head, value feature]`, and after it comes the last state.
    """

    def __init__(
        self,
        operands: tuple[Tensor, Tensor, Tensor],
        state: Tensor,
        decays: Tensor,
        rates: Tensor | None,
    ) -> None:
        query, key, value = operands
        self.batch, self.length = query.shape[:2]
        self.query_heads, self.key_heads, self.heads = static([x.shape[2] for x in operands])
        self.depth, self.width = static([key.shape[3], value.shape[3]])
        self.decay_depth, self.has_rates = decays.shape[3], rates is not None
        self.result_shape = (*query.shape[:2], max(self.query_heads, self.heads), self.width)
        size = dims.product(self.result_shape) + state.size
        super().__init__(
            value.dtype, [size], [*operands, state, decays, *([] if rates is None else [rates])]
        )
