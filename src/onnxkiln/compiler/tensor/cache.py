"""Key-value caches that live in the caller's buffers, so that appending moves nothing old."""

from __future__ import annotations

from typing import NamedTuple

from onnxkiln.compiler.tensor.core import Elementwise, Input, Tensor, View, elementwise
from onnxkiln.compiler.tensor.expr import FLOAT16, Op, loops_over
from onnxkiln.compiler.tensor.operations import Assembly, Piece
from onnxkiln.compiler.tensor.scope import current, guards
from onnxkiln.sizes.dims import Dim, Shape, is_equal


class Appended(Assembly):
    """The memory of the input `buffer`, once new positions are written behind the past."""

    def __init__(self, buffer: Input, piece: Piece) -> None:
        super().__init__(buffer.dtype, buffer.shape, [piece], None)
        self.buffer = buffer


class WindowRows(NamedTuple):
    """Which positions of a cache with a sliding window matter to a step."""

    origin: Dim  # The position in the first row of its buffer.
    start: Dim  # The step reads none before this one.


class Filled(View):
    """The first `length` positions of a cache. With a window, only the last are in its buffer."""

    def __init__(self, buffer: Tensor, axis: int, length: Dim, window: WindowRows | None) -> None:
        shape = (*buffer.shape[:axis], length, *buffer.shape[axis + 1 :])
        origin = window.origin if window else 0
        super().__init__(buffer, shape, lambda index: _shifted(index, axis, -origin))
        self.axis, self.length, self.window = axis, length, window


class Past(Filled):
    """A cache before this step. It can be appended to once, and not in a branch or a loop."""

    def __init__(self, buffer: Input, axis: int, length: Dim, window: WindowRows | None) -> None:
        super().__init__(buffer, axis, length, window)
        self.buffer, self._scope = buffer, current()
        self.present: Filled | None = None

    def append(self, new: Tensor) -> Tensor:
        """The past followed by `new`, whose other axes must be known to match."""
        axis, length = self.axis, self.length + new.shape[self.axis]
        origin = self.window.origin if self.window else 0
        message = "{} positions exceed a capacity of {}"
        guards().ordered(length - origin, self.buffer.shape[axis], message)

        def place(index: Shape) -> Shape:
            return _shifted(index, axis, self.length - origin)

        stored = new
        if self.dtype == FLOAT16 != new.dtype:  # An infinite key would make every score NaN.
            clipped = elementwise(Op.MIN, elementwise(Op.MAX, new, -65504), 65504)
            stored = elementwise(Op.CAST, clipped, dtype=FLOAT16)
        elif self.dtype != new.dtype:
            stored = elementwise(Op.CAST, new, dtype=self.dtype)
        self.present = Filled(
            Appended(self.buffer, Piece(stored, place)), axis, length, self.window
        )
        if self.dtype == new.dtype:
            return self.present
        return elementwise(Op.CAST, self.present, dtype=new.dtype)


def _shifted(index: Shape, axis: int, by: Dim) -> Shape:
    return (*index[:axis], index[axis] + by, *index[axis + 1 :])


def cache_behind(x: Tensor) -> Filled | None:
    """The present cache of which `x` is a view `[..., position, feature]`, if there is one."""
    loops = loops_over(x.shape)
    index: Shape = tuple(loop.dim for loop in loops)
    while isinstance(x, View) and not isinstance(x, Filled):
        index, x = tuple(x.place(index)), x.source
    if not isinstance(x, Filled) or isinstance(x, Past):
        return None
    # A cache of one position may be broadcast, but then no window has left anything out.
    position = loops[-2].dim
    return x if index[x.axis] in (position, position * (1 - is_equal(x.length, 1))) else None


def without_float_casts(x: Tensor) -> Tensor:
    while (
        isinstance(x, Elementwise)
        and x.op is Op.CAST
        and x.dtype.kind == x.sources[0].dtype.kind == "f"
    ):
        x = x.sources[0]
    return x


def open_past(x: Tensor | None, axis: int) -> Past | None:
    """The cache that `x` shows, if it can be appended to here along `axis`."""
    past = None if x is None else without_float_casts(x)
    if isinstance(past, Past) and (past.axis, past.present, past._scope) == (axis, None, current()):
        return past
    return None
