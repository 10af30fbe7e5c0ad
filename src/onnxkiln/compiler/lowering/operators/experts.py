"""ONNX Runtime's mixtures of experts, with float or quantized weights."""

import math
from collections.abc import Callable
from typing import NamedTuple

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.operators.activations import gelu, relu, swish
from onnxkiln.compiler.lowering.operators.indexing import gather_elements
from onnxkiln.compiler.lowering.operators.normalization import softmax
from onnxkiln.compiler.lowering.operators.packed_weights import (
    block_parameters,
    check_format,
    unpacked,
)
from onnxkiln.compiler.lowering.operators.selection import top_k
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.select.blocks import BlockWeights, suits_blocks
from onnxkiln.compiler.select.experts import Routing
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT32, INT64, Op
from onnxkiln.compiler.tensor.maths import cast, clip, minimum, reduce
from onnxkiln.compiler.tensor.movement import (
    expand,
    move_axis,
    reshape,
    static,
    take,
    unsqueeze,
    with_shape,
)
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes import dims
from onnxkiln.sizes.guards import ShapeError

_DOMAIN = "com.microsoft"
# Weights with one scale for a whole column are stored in blocks of up to this many all the same.
_BLOCK_OF_COLUMNS = 128

Activation = Callable[[Tensor], Tensor]


class _Layer(NamedTuple):
    """One layer of every expert."""

    multiply: Callable[[Routing, Tensor], Tensor]
    bias: Tensor | None

    def __call__(self, routing: Routing, rows: Tensor) -> Tensor:
        result = self.multiply(routing, rows)
        if self.bias is None:
            return result
        bias = with_shape(self.bias, [routing.experts, result.shape[2]], "a bias")
        return result + routing.by_group(bias)


@lowers("MoE", domain=_DOMAIN)
def mixture_of_experts(
    x: Tensor,
    scores: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None = None,
    third: Tensor | None = None,
    third_bias: Tensor | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    k: int = 1,
    normalize_routing_weights: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: int = 0,
) -> Tensor:
    """Weights are `[expert, column, depth]`."""
    if use_sparse_mixer or third is not None or third_bias is not None:
        raise UnsupportedError("use_sparse_mixer and a third layer of weights are not supported")

    def layer(weights: Tensor, bias: Tensor | None) -> _Layer:
        def multiply(routing: Routing, rows: Tensor) -> Tensor:
            _check_weights(weights, routing, rows.shape[2])
            return routing.multiply(rows, move_axis(weights, 1, 2))

        return _Layer(multiply, bias)

    settings = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    best, chosen = _route(x, scores, k)
    shares = softmax(best) if normalize_routing_weights else _of_chosen(softmax(scores), chosen)
    layers = layer(up, up_bias), _activation(activation_type, *settings), layer(down, down_bias)
    return _mix(x, Routing(chosen, *static(scores.shape[1:])), shares, *layers)


@lowers("QMoE", domain=_DOMAIN)
def quantized_mixture_of_experts(
    x: Tensor,
    scores: Tensor,
    up: Tensor,
    up_scales: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_scales: Tensor,
    down_bias: Tensor | None = None,
    third: Tensor | None = None,
    third_scales: Tensor | None = None,
    third_bias: Tensor | None = None,
    up_zeros: Tensor | None = None,
    down_zeros: Tensor | None = None,
    third_zeros: Tensor | None = None,
    given_shares: Tensor | None = None,
    *,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: str = "relu",
    block_size: int = 0,
    expert_weight_bits: int = 4,
    k: int = 1,
    normalize_routing_weights: int = 0,
    quant_type: str = "int",
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    use_sparse_mixer: int = 0,
    weights_prepacked: int = -1,
) -> Tensor:
    """Weights are `[expert, column, byte]`. Without a `block_size`, a column has one scale."""
    if use_sparse_mixer or any(
        x is not None for x in (third, third_scales, third_bias, third_zeros)
    ):
        raise UnsupportedError("use_sparse_mixer and a third layer of weights are not supported")
    if quant_type != "int" or weights_prepacked > 0:
        raise UnsupportedError(
            "weights that are small floats or packed for a GPU are not supported"
        )
    bits = expert_weight_bits
    check_format(bits, block_size or _BLOCK_OF_COLUMNS)
    allows_int8 = bool(block_size) and (accuracy_level == 4 or bits == 8)

    def layer(packed: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None) -> _Layer:
        def multiply(routing: Routing, rows: Tensor) -> Tensor:
            _check_weights(packed, routing, rows.shape[2] * bits // 8)
            stored = _in_blocks(packed, scales, zeros, bits, block_size)
            if suits_blocks(rows, stored):
                return routing.multiply_packed(rows, stored, allows_int8)
            levels = unpacked(stored.levels, bits, stored.levels.shape[2] * 8 // bits)
            weights = (cast(levels, FLOAT32) - stored.zeros) * stored.scales
            weights = reshape(weights, [*packed.shape[:2], rows.shape[2]])
            return routing.multiply(rows, move_axis(weights, 1, 2))

        return _Layer(multiply, bias)

    settings = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    best, chosen = _route(x, scores, k)
    shares = softmax(best)  # Here ONNX Runtime normalizes whatever the attribute says.
    if given_shares is not None:
        shares = _of_chosen(with_shape(given_shares, scores.shape, "router_weights"), chosen)
        shares = shares / reduce(Op.ADD, shares, [1]) if normalize_routing_weights else shares
    return _mix(
        x,
        Routing(chosen, *static(scores.shape[1:])),
        shares,
        layer(up, up_scales, up_zeros, up_bias),
        _activation(activation_type, *settings),
        layer(down, down_scales, down_zeros, down_bias),
    )


@lowers("GatedAdd", domain=_DOMAIN)
def gated_add(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    """It adds a shared expert's result, with one gate for each row."""
    gate = with_shape(gate, [*x.shape[:-1], 1], "the gate")
    return x + with_shape(y, x.shape, "the second input") * gate


def _route(x: Tensor, scores: Tensor, k: int) -> list[Tensor]:
    """The best scores of each token, and their experts."""
    if x.rank not in (2, 3) or scores.rank != 2 or k < 1:
        raise ShapeError("the input must have rank 2 or 3, router_probs rank 2, and k be positive")
    if x.dtype != FLOAT32:
        raise UnsupportedError(f"experts do not compute in {x.dtype}")
    tokens = dims.product(x.shape[:-1])
    guards().equal(scores.shape[0], tokens, "router_probs has {} rows for {} tokens")
    return top_k(scores, constant(k, INT64))


def _of_chosen(values: Tensor, chosen: Tensor) -> Tensor:
    return gather_elements(values, chosen, axis=1)


def _mix(
    x: Tensor, routing: Routing, shares: Tensor, up: _Layer, activation: Activation, down: _Layer
) -> Tensor:
    rows = routing.dispatch(reshape(x, [shares.shape[0], x.shape[-1]]))
    results = routing.collect(down(routing, activation(up(routing, rows))))
    guards().equal(results.shape[2], x.shape[-1], "the experts give {} features, not {}")
    return reshape(reduce(Op.ADD, results * unsqueeze(shares, 2), [1]), x.shape)


def _activation(name: str, fusion: int, alpha: float, beta: float, limit: float) -> Activation:
    def swiglu(x: Tensor) -> Tensor:
        """The gates and the values take turns."""
        (width,) = static(x.shape[2:])
        if width % 2:
            raise ShapeError(f"swiglu cannot split {width} features in two")
        gate, linear = (take(x, 2, first, width // 2, 2) for first in (0, 1))
        if limit != math.inf:
            gate, linear = minimum(gate, limit), clip(linear, -limit, limit)
        return swish(gate, alpha=alpha) * (linear + beta)

    known: dict[str, Activation] = {
        "relu": relu,
        "gelu": lambda x: gelu(x, approximate="tanh"),
        "silu": swish,
        "identity": lambda x: x,
        "swiglu": swiglu,
    }
    if name not in known or fusion != int(name == "swiglu"):
        raise UnsupportedError(f"activation {name!r} with swiglu_fusion={fusion} is not supported")
    return known[name]


def _check_weights(weights: Tensor, routing: Routing, row_length: dims.Dim) -> None:
    if weights.rank != 3 or weights.size == 0:
        raise ShapeError("the weights of the experts must have rank 3, and not be empty")
    guards().equal(weights.shape[0], routing.experts, "there are weights for {} of {} experts")
    guards().equal(weights.shape[2], row_length, "a row of weights has length {}, not {}")


def _in_blocks(
    packed: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block_size: int
) -> BlockWeights:
    """The columns of one expert after another."""
    experts, columns, length = static(packed.shape)
    count, depth = experts * columns, length * 8 // bits
    block = block_size or math.gcd(depth, _BLOCK_OF_COLUMNS)
    if depth % block:
        raise ModelError(f"blocks of {block} weights do not fill a column of {depth}")
    levels = reshape(packed, [count, depth // block, block * bits // 8])
    if block_size:
        return BlockWeights(
            bits, levels, *block_parameters(zeros, scales, bits, count, depth // block)
        )
    # Here the zero points of an expert's columns share bytes.
    by_column = block_parameters(zeros, scales, bits, experts, columns)
    spread = (expand(reshape(x, [count, 1, 1]), [count, depth // block, 1]) for x in by_column)
    return BlockWeights(bits, levels, *spread)
