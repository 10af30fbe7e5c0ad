"""Softmax and the normalizations."""

import functools
from collections.abc import Callable, Sequence

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.operators.reductions import position_of
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.core import Computed, SoftmaxOf, Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32, Op
from onnxkiln.compiler.tensor.maths import (
    cast,
    equal,
    exp,
    log1p,
    mean,
    positions,
    reduce,
    sqrt,
    where,
)
from onnxkiln.compiler.tensor.movement import Reshaped, copy, expand, reshape
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import normalize_axes, normalize_axis
from onnxkiln.sizes import dims
from onnxkiln.sizes.dims import Dim
from onnxkiln.sizes.guards import ShapeError


@lowers("Softmax", since=13)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axes = [normalize_axis(axis, x.rank)]
    weights = exp(x - reduce(Op.MAX, x, axes))
    result = weights * (1 / reduce(Op.ADD, weights, axes))
    if axes == [x.rank - 1]:
        result.known_as = SoftmaxOf(x)
    return result


@lowers("LogSoftmax", since=13)
def log_softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axes = [normalize_axis(axis, x.rank)]
    shifted = x - reduce(Op.MAX, x, axes)
    # The largest term is 1. Summing the others apart keeps the digits of a result near 0.
    others = reduce(Op.ADD, where(shifted < 0, exp(shifted), 0), axes)
    ties = reduce(Op.ADD, cast(equal(shifted, 0), x.dtype), axes) - 1
    return shifted - log1p(others + ties)


@lowers("Hardmax", since=13)
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    largest = position_of(Op.MAX, x, axis)
    return cast(equal(largest, cast(positions(x.shape, axis), largest.dtype)), x.dtype)


def _over_trailing_axes(
    function: Callable[[Tensor], Tensor], x: Tensor, *, axis: int = 1
) -> Tensor:
    """Before opset 13, these three take all the axes from `axis` on as one."""
    axis = normalize_axis(axis, x.rank)
    return reshape(function(reshape(x, [*x.shape[:axis], dims.product(x.shape[axis:])])), x.shape)


for _name, _function in (("Softmax", softmax), ("LogSoftmax", log_softmax), ("Hardmax", hardmax)):
    lowers(_name)(functools.partial(_over_trailing_axes, _function))


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the distances from it, and the variance."""
    centre = mean(of_kind(x, "f"), axes)
    centred = x - centre
    return centre, centred, mean(centred * centred, axes)


@lowers("LayerNormalization")
def layer_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Tensor]:
    centre, centred, variance = _moments(x, range(normalize_axis(axis, x.rank), x.rank))
    inverse = 1 / sqrt(variance + epsilon)
    result = centred * inverse * expand(scale, x.shape)
    result = result if bias is None else result + expand(bias, x.shape)
    return [result, *(cast(y, FLOAT32) if stash_type == 1 else y for y in (centre, inverse))]


@lowers("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    axes = range(normalize_axis(axis, x.rank), x.rank)
    inverse = 1 / sqrt(mean(of_kind(x, "f") * x, axes) + epsilon)
    return cast(x * inverse, scale.dtype) * expand(scale, x.shape)


def _by_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """`parameter`, whose axes are those of `x` from the second on, in a form that broadcasts."""
    if not 0 < parameter.rank < x.rank:
        raise ShapeError(f"a parameter of rank {parameter.rank} does not fit rank {x.rank}")
    message = "a parameter has size {} where the input has size {}"
    pairs = zip(parameter.shape, x.shape[1:], strict=False)
    shape = [guards().equal(own, wanted, message) for own, wanted in pairs]
    return reshape(cast(parameter, x.dtype), [*shape, *[1] * (x.rank - 1 - parameter.rank)])


@lowers("BatchNormalization", since=7)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    centre: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> list[Tensor]:
    if outputs > 1 and not training_mode:
        raise UnsupportedError("statistics are supported only with training_mode=1")
    data = reshape(x, [*x.shape, 1]) if x.rank == 1 else x
    running = []
    if training_mode:
        own_centre, _, own_variance = _moments(data, [0, *range(2, data.rank)])
        fresh = [reshape(own, [own.size]) for own in (own_centre, own_variance)]
        running = [
            old * momentum + cast(new, old.dtype) * (1 - momentum)
            for old, new in zip((centre, variance), fresh, strict=True)
        ]
        centre, variance = fresh
    factor = _by_channel(scale, data) / sqrt(_by_channel(variance, data) + epsilon)
    shift = _by_channel(bias, data) - _by_channel(centre, data) * factor
    return [reshape(data * factor + shift, x.shape), *running]


@lowers("InstanceNormalization", since=6)
def instance_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5
) -> Tensor:
    if isinstance(x, Reshaped) and _merges_channels(image := x.source, x):
        # This is how PyTorch exports a group normalization.
        scale, bias = (_for_members(parameter, x.shape[1], image) for parameter in (scale, bias))
        return reshape(_in_groups(image, x.shape[1], scale, bias, epsilon), x.shape)
    centre, _, variance = _moments(x, range(2, x.rank))
    return (x - centre) * (_by_channel(scale, x) / sqrt(variance + epsilon)) + _by_channel(bias, x)


def _merges_channels(image: Tensor, grouped: Tensor) -> bool:
    match image.shape, grouped.shape:
        case (batch, int(channels), _, *_), (same, int(groups), _) if batch == same:
            return 0 < groups < channels and channels % groups == 0
    return False


def _for_members(parameter: Tensor, groups: Dim, x: Tensor) -> Tensor:
    """A number for each channel of `x`, from one for each group."""
    repeated = expand(reshape(parameter, (groups, 1)), (groups, x.shape[1] // groups))
    return reshape(repeated, [x.shape[1]])


def _in_groups(x: Tensor, groups: Dim, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    """Sums are taken channel by channel and then pooled, so that every pass is in memory order."""
    batch, channels = of_kind(x, "f").shape[:2]
    members = (groups, channels // groups)

    def group_mean(values: Tensor) -> Tensor:
        own = mean(values, range(2, x.rank))
        pooled = mean(reshape(own, (batch, *members)), [2])
        shared = copy(reshape(expand(pooled, (batch, *members)), own.shape))
        for small in (own, shared):
            assert isinstance(small, Computed)
            small.kept = True
        return shared

    centre = group_mean(x)
    centred = x - centre
    factor = _by_channel(scale, x) / sqrt(group_mean(centred * centred) + epsilon)
    return (x - centre) * factor + _by_channel(bias, x)


@lowers("GroupNormalization")
def group_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    opset: int,
) -> Tensor:
    if x.rank < 2 or num_groups < 1:
        raise ShapeError("the input needs a channel axis, and at least one group")
    if opset < 21:
        scale, bias = (_for_members(parameter, num_groups, x) for parameter in (scale, bias))
    return _in_groups(x, num_groups, scale, bias, epsilon)


@lowers("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    if p not in (1, 2):
        raise ModelError(f"p must be 1 or 2, not {p}")
    axes, x = [normalize_axis(axis, x.rank)], of_kind(x, "f")
    norm = reduce(Op.ADD, abs(x), axes) if p == 1 else sqrt(reduce(Op.ADD, x * x, axes))
    return where(equal(norm, 0), 0, x / norm)


@lowers("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    _, centred, variance = _moments(x, normalize_axes(axes, x.rank) or range(x.rank))
    return centred / (sqrt(variance) + epsilon)
