"""RoiAlign. A unit is a row of bins of one region, and vectors run along the channels."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.scan import vectors
from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import INT64
from onnxkiln.compiler.tensor.routines import PooledRegions
from onnxkiln.sizes import dims


class _Axis(NamedTuple):
    """How a region lies along one axis of its image."""

    start: Value
    step: Value  # The size of a bin.
    samples: Value
    size: Value


def regions_kernel(isa: Isa, pooled: PooledRegions) -> Kernel:
    code = KernelCode(isa)
    x, corners, images = map(code.memory, pooled.sources)
    height, width = map(code.size, pooled.image_shape)
    channels, (rows, columns) = code.size(pooled.shape[-1]), pooled.bins
    with code.loop(code.end, code.first) as unit:
        region = unit // rows
        image = x.at(images[region].to(INT64) * height * width * channels)
        axes = []
        for axis, size in enumerate((height, width)):
            step = corners[region * 4 + axis + 2] / pooled.bins[axis]
            samples = code.constant(pooled.samples) if pooled.samples else _spanned(step)
            axes.append(_Axis(corners[region * 4 + axis], step, samples, size))
        count = axes[0].samples * axes[1].samples
        share = 1 / count.max(1).to(pooled.dtype)
        zero = code.constant(0, pooled.dtype)
        start = zero if pooled.average else (count > 0).select(-math.inf, zero)
        with code.loop(columns) as column:
            out = code.memory(pooled).at((unit * columns + column) * channels)
            for at, mask in vectors(code, channels):
                out.store(at, start.spread(isa.lanes), mask)
            with _samples(code, axes[0], unit % rows) as ys, _samples(code, axes[1], column) as xs:
                taps = [
                    (
                        image.at((top * width + left) * channels),
                        a * b * share if pooled.average else a * b,
                    )
                    for top, a in ys
                    for left, b in xs
                ]
                for at, mask in vectors(code, channels):
                    total = out.load(at, isa.lanes, mask)
                    for pixel, weight in taps:
                        term = pixel.load(at, isa.lanes, mask) * weight
                        total = total + term if pooled.average else total.max(term)
                    out.store(at, total, mask)
    units = dims.choose(pooled.size, pooled.shape[0] * rows, 0)
    return code.kernel("regions", units, pooled.size * max(pooled.samples, 2) ** 2 // 2)


def _spanned(step: Value) -> Value:
    return step.intrinsic("ceil").max(0).to(INT64)


@contextlib.contextmanager
def _samples(code: Code, axis: _Axis, place: Value) -> Iterator[list[tuple[Value, Value]]]:
    """A loop over a bin's samples. Gives the two pixels around each, and their weights."""
    dtype = axis.step.dtype
    with code.loop(axis.samples) as sample:
        within = (sample.to(dtype) + 0.5) * axis.step / axis.samples.to(dtype)
        at = axis.start + place.to(dtype) * axis.step + within
        is_near = (at >= -1) & (at <= axis.size.to(dtype))
        at = is_near.select(at, 0).max(0).min((axis.size - 1).to(dtype))
        below = at.to(INT64).min(axis.size - 1)
        past = at - below.to(dtype)
        above = (below + 1).min(axis.size - 1)
        yield [(below, is_near.select(1 - past, 0)), (above, is_near.select(past, 0))]
