"""Shapes to try for a model's inputs, the likeliest first."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice

import onnx_ir as ir

from onnxkiln.base.specs import TensorSpec
from onnxkiln.graph.analysis.uses import Use, constant_of
from onnxkiln.graph.operators import Role, operator

Shapes = dict[str, tuple[int, ...]]
Pins = Mapping[str, Sequence[int | None]]

# Sides that vision models are trained at, and lengths that text and audio models are cut to.
USUAL_SIDES = (128, 224, 256, 384, 512, 640)
USUAL_LENGTHS = (64, 128, 256, 512)
SIGNAL_LENGTHS = (1024, 4096, 16000)


@dataclass(frozen=True)
class Sizes:
    """A size for each kind of free axis.

    The length is odd and over one vector of 16 floats, so that whole vectors and tails both run.
    The sides differ, and are multiples of 32, as networks that halve an image five times need.
    """

    batch: int = 2
    length: int = 19
    height: int = 64
    width: int = 96
    past: int = 5
    inner_is_batch: bool = False  # Unnamed inner axes are the batch, as in a recurrent state.
    spread: int = 0  # Each further name of a length is longer by this much.
    rank: int = 2  # For inputs whose rank is unknown.


class Sizer:
    """Gives the free axes of a model's inputs their kinds, and then their sizes."""

    def __init__(
        self, model: ir.Model, specs: Sequence[TensorSpec], uses: Mapping[str, Use]
    ) -> None:
        self._model, self._uses = model, uses
        self._specs = specs
        self._has_past = any(uses[spec.name].is_past for spec in specs)

    def first_guesses(self) -> Iterator[Sizes]:
        for sizes in self._usual_sizes():
            yield sizes
            yield replace(sizes, inner_is_batch=True)
            yield replace(sizes, batch=1, inner_is_batch=True)

    def other_than(self, sizes: Sizes) -> Iterator[Sizes]:
        """Variations of sizes that worked, from the most different to the same."""
        batch = 1 if sizes.batch > 1 else 2
        shorter = replace(sizes, length=sizes.length // 3 + 1, past=0)
        turned = replace(shorter, height=sizes.width, width=sizes.height)
        for changed in (replace(turned, spread=2), turned, replace(sizes, length=sizes.length * 2)):
            yield replace(changed, batch=batch)
            yield changed
        yield replace(sizes, batch=batch)
        yield sizes

    def shapes(self, sizes: Sizes) -> Shapes:
        named: dict[str, int] = {}
        # An axis that several inputs share takes its size from the input whose use is best known.
        for spec in sorted(self._specs, key=self._uncertainty):
            for axis, name in enumerate(spec.shape or ()):
                if isinstance(name, str):
                    named.setdefault(name, self._size(spec, axis, sizes))
        # A model may accept a mask that is too long, and then compute nonsense.
        if not any(use.is_mask for use in self._uses.values()):
            lengths = [name for name, size in named.items() if size == sizes.length]
            named |= {name: sizes.length + sizes.spread * n for n, name in enumerate(lengths)}
        if not self._has_past:  # Exporters call a mask's axis "past + 1" whatever the length.
            named |= {name: _evaluate(name, named) for name in named if not name.isidentifier()}
        return {spec.name: self._shape(spec, sizes, named) for spec in self._specs}

    def _shape(self, spec: TensorSpec, sizes: Sizes, named: Mapping[str, int]) -> tuple[int, ...]:
        if spec.shape is None:
            spec = replace(spec, shape=(None,) * sizes.rank)
        shape = [named[size] if isinstance(size, str) else size for size in spec.shape or ()]
        return tuple(self._size(spec, a, sizes) if n is None else n for a, n in enumerate(shape))

    def _uncertainty(self, spec: TensorSpec) -> tuple[bool, bool, bool]:
        use = self._uses[spec.name]
        return not use.fixed_axes, use.is_mask, len(spec.shape or ()) < 2

    def _size(self, spec: TensorSpec, axis: int, sizes: Sizes) -> int:
        use, shape = self._uses[spec.name], spec.shape or ()
        rank = len(shape)
        if demanded := use.fixed_axes.get(axis) or use.fixed_axes.get(axis - rank):
            return demanded
        if axis == 0 and (rank > 1 or any(len(s.shape or ()) > 1 for s in self._specs)):
            return sizes.batch
        if sizes.inner_is_batch and 0 < axis < rank - 1 and not use.is_signal:
            return sizes.batch
        free = [a for a in range(1, rank) if not isinstance(shape[a], int)]
        if use.is_signal and rank >= 4 and axis in free[-2:]:
            return sizes.width if axis == free[-1] else sizes.height
        if use.is_past:
            return sizes.past
        if use.is_mask and self._has_past and axis == rank - 1:
            return sizes.past + self._new_tokens(sizes)
        return sizes.length

    def _new_tokens(self, sizes: Sizes) -> int:
        for spec in self._specs:
            if self._uses[spec.name].table_size and spec.shape:
                return _int(spec.shape[-1], sizes.length)
        return sizes.length

    def _usual_sizes(self) -> Iterator[Sizes]:
        yield Sizes()
        if self._has_past:
            yield from (Sizes(length=1), Sizes(past=0))
        if any(spec.shape is None for spec in self._specs):
            yield from (Sizes(rank=rank) for rank in (1, 3, 4))
        signal = any(use.is_signal for use in self._uses.values())
        for length, side in _sizes_of_position_tables(self._model) if signal else ():
            yield Sizes(length=length, height=side, width=side)
        yield from (Sizes(length=length) for length in USUAL_LENGTHS)
        yield from (Sizes(height=side, width=side) for side in USUAL_SIDES)
        yield from (Sizes(length=length) for length in SIGNAL_LENGTHS if signal)
        # Axes of different names may have to be equal, and a few models take nothing but ones.
        yield from (Sizes(n, n, n, n, n) for n in (4, 3, 1))


def _int(size: int | str | None, default: int = 0) -> int:
    return size if isinstance(size, int) else default


def _evaluate(name: str, named: Mapping[str, int]) -> int:
    """An axis called "2*n" is twice as long as the one called "n"."""
    try:
        return _int(ir.SymbolicDim(name).evaluate(named), named[name])  # type: ignore[arg-type]
    except ValueError:
        return named[name]


def _sizes_of_position_tables(model: ir.Model) -> Iterator[tuple[int, int]]:
    """The input length and side that would fill a table of positions added after convolutions.

    A transformer for images or speech often declares free axes, and then takes only one size.
    """
    ops = [operator(node) for node in islice(model.graph.all_nodes(), 400)]
    convs = [op for op in ops if Role.SIGNAL in op.role(0) and op.window_terms() is not None]
    strides = [op.attribute("strides", [1])[-1] for op in convs]
    added = [constant_of(value) for op in ops for value in op.inputs_as(Role.OFFSET).values()]
    rows = [
        table.shape.numpy()[-2] for table in added if table is not None and len(table.shape) > 1
    ]
    for count in islice(dict.fromkeys(n for n in rows if n > 1), 2):
        for stride in islice(dict.fromkeys(accumulate(strides, lambda a, b: a * b)), 3):
            # The square root rounds down, which leaves out the class token.
            yield count * stride, math.isqrt(count) * stride
