"""Joins a depthwise convolution with the products around it, where the images between are wide."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from onnxkiln.base.options import CHAINS
from onnxkiln.compiler.kernels.chain import MOST_CHAINED_TAPS
from onnxkiln.compiler.llvm.isa import isa_for
from onnxkiln.compiler.schedule.fusion import ControlStep, FusedKernel, Schedule
from onnxkiln.compiler.tensor import expr, layout
from onnxkiln.compiler.tensor.operations import Depthwise, Product
from onnxkiln.sizes import dims

Step = FusedKernel | ControlStep

# Each line of pixels reads all of a product's weights. They may take this share of the L2 cache.
_WEIGHTS_SHARE = 1 / 8


def with_chains(schedule: Schedule) -> list[Step]:
    """The steps of a schedule, with one for each chain."""
    if CHAINS in schedule.scope.settings.skip:
        return schedule.steps
    return list(_Chains(schedule).steps())


class _Chains:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._isa = isa_for(schedule.scope.settings.cpu)
        self._l2_bytes = self._isa.l2_bytes

    def steps(self) -> Iterator[Step]:
        chain: list[FusedKernel] = []
        for step, following in itertools.pairwise([*self._schedule.steps, None]):
            assert step is not None
            if isinstance(step, FusedKernel) and self._feeds(step, following, chain):
                chain.append(step)
            elif chain:
                assert isinstance(step, FusedKernel)
                origins = [origin for layer in (*chain, step) for origin in layer.origins]
                yield dataclasses.replace(step, origins=origins, chained=tuple(chain))
                chain = []
            else:
                yield step

    def _feeds(self, step: FusedKernel, following: Step | None, chain: list[FusedKernel]) -> bool:
        """Whether `following` can take the lines of `step` as they are made."""
        if not isinstance(following, FusedKernel) or step.target not in self._schedule.private:
            return False
        match step.template, following.template:
            case Product() as product, Depthwise() as depthwise if not chain:
                image, reader = depthwise.input_shape, _reads_lines(depthwise)
            case Depthwise() as depthwise, Product() as product:
                image, reader = depthwise.shape, _reads_pixels(product, depthwise)
            case _:
                return False
        return (
            reader
            and following.template is not None
            and following.template.sources[0] is step.target
            and depthwise.rank == 4
            and math.prod(depthwise.taps) * depthwise.window.size <= MOST_CHAINED_TAPS
            and product.rows == image[:-1]
            and self._is_light(product)
            and self._is_wide(dims.product(image[1:]) * step.target.dtype.itemsize)
            and _writes_in_order(step, image)
        )

    def _is_light(self, product: Product) -> bool:
        if type(product) is not Product or not product.sources[1].fixed:
            return False
        taps, microkernel = math.prod(product.taps), self._isa.microkernel(product.operands)
        weights = layout.typical(taps * product.depth * product.columns * microkernel.step_bytes)
        alone = dims.product(product.batch) == 1
        return alone and taps <= MOST_CHAINED_TAPS and weights <= self._l2_bytes * _WEIGHTS_SHARE

    def _is_wide(self, image_bytes: dims.Dim) -> bool:
        """An image of free size counts as large: light weights are those of the first layers."""
        return not dims.at_most(image_bytes, self._l2_bytes)


def _writes_in_order(step: FusedKernel, image: dims.Shape) -> bool:
    """Whether the kernel fills its target with that image, in row-major order."""
    statement = step.finished()
    position = layout.flatten(expr.index_of(statement.loops), statement.extents)
    whole = step.target.size == dims.product(statement.extents) == dims.product(image)
    return whole and statement.extents[-1] == image[-1] and statement.body.dims == (position,)


def _reads_lines(depthwise: Depthwise) -> bool:
    """Whether its source is its input, in row-major order."""
    row, tap = (expr.index_of(expr.loops_over(n)) for n in (depthwise.shape[:-2], depthwise.taps))
    line = [window.position(*at) for window, *at in zip(depthwise.outer, row[1:], tap, strict=True)]
    start = layout.flatten((row[0], *line, 0, 0), depthwise.input_shape)
    return (depthwise.line(row, tap)[0], depthwise.pixel_stride) == (start, depthwise.channels)


def _reads_pixels(product: Product, depthwise: Depthwise) -> bool:
    """Whether each of its rows is the pixel in the same place, and no more than that."""
    if product.taps or product.rows != depthwise.shape[:-1]:
        return False
    row = expr.index_of(expr.loops_over(product.rows))
    start = product.left((0,) * len(product.batch), row, ())[0]
    return start == layout.flatten((*row, 0), depthwise.shape)
