"""ONNX Runtime's operators for the linear attention of hybrid decoders, such as Qwen3.5."""

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.operators.activations import softplus, swish
from onnxkiln.compiler.lowering.operators.normalization import rms_normalization
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.maths import cast, exp, sigmoid
from onnxkiln.compiler.tensor.movement import expand, full, reshape, static, take, with_shape
from onnxkiln.compiler.tensor.routines import Recurrence
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.sizes import dims
from onnxkiln.sizes.guards import ShapeError

_DOMAIN = "com.microsoft"
# A strip of the state, which has this many rows, must fit in a thread's scratch memory.
_DEEPEST_KEY = 1024


@lowers("LinearAttention", domain=_DOMAIN)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: Tensor | None = None,
    log_decays: Tensor | None = None,
    rates: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Tensor]:
    """`chunk_size` is a hint for GPUs."""
    if state_window or query.dtype != FLOAT32:
        raise UnsupportedError("state_window and float64 are not supported")
    if update_rule not in ("linear", "gated", "delta", "gated_delta"):
        raise ModelError(f"update_rule={update_rule!r} is not valid")
    if ("gated" in update_rule and log_decays is None) or (
        "delta" in update_rule and rates is None
    ):
        raise ModelError(f"update_rule={update_rule!r} lacks its decay or its beta")
    query, key, value = _in_heads(query, key, value, q_num_heads, kv_num_heads)
    (batch, length, heads, width), (depth,) = value.shape, static(key.shape[3:])

    shape = (batch, heads, depth, width)
    past = full(shape, 0, FLOAT32) if past is None else with_shape(past, shape, "the state")
    decays = full([batch, length, heads, 1], 1, FLOAT32)
    if log_decays is not None and "gated" in update_rule:
        count = 1 if log_decays.shape[-1:] == (heads,) else depth
        log_decays = with_shape(log_decays, [batch, length, heads * count], "the decay")
        decays = reshape(exp(log_decays), [batch, length, heads, count])
    rates = (
        expand(rates, [batch, length, heads])
        if rates is not None and "delta" in update_rule
        else None
    )

    both = Recurrence((query, key, value), past, decays, rates)
    size = dims.product(both.result_shape)
    result = reshape(take(both, 0, 0, size), [batch, length, dims.product(both.result_shape[2:])])
    return [result * (scale or depth**-0.5), reshape(take(both, 0, size, past.size), shape)]


def _in_heads(
    query: Tensor, key: Tensor, value: Tensor, query_heads: int, heads: int
) -> list[Tensor]:
    """Each as `[batch, position, head, feature]`. The keys may have fewer heads than the values."""
    if {query.rank, key.rank, value.rank} != {3}:
        raise ShapeError("the queries, keys and values must have rank 3")
    if min(query_heads, heads) < 1 or max(query_heads, heads) % min(query_heads, heads):
        raise ModelError("one of q_num_heads and kv_num_heads must divide the other")
    of_query, of_key, of_value = static([x.shape[2] for x in (query, key, value)])
    depth, width = of_query // query_heads, of_value // heads
    if not (width and 0 < depth <= min(_DEEPEST_KEY, of_key)):
        raise UnsupportedError(f"heads must have from 1 to {_DEEPEST_KEY} features")
    if heads % (of_key // depth):
        raise ModelError(f"{of_key // depth} heads of keys cannot serve {heads} heads of values")
    layouts = (query_heads, depth), (of_key // depth, depth), (heads, width)
    return [
        reshape(
            with_shape(x, [*query.shape[:2], count * size], name), [*query.shape[:2], count, size]
        )
        for x, (count, size), name in zip(
            (query, key, value), layouts, ("the query", "the key", "the value"), strict=True
        )
    ]


@lowers("LinearAttentionGate", domain=_DOMAIN)
def linear_attention_gate(
    a: Tensor, bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> list[Tensor]:
    """The logarithm of the decay, and the rate of the update."""
    log_decay = softplus(a + cast(bias, a.dtype)) * cast(decay_scale, a.dtype)
    return [log_decay] if b is None else [log_decay, sigmoid(b)]


@lowers("GatedRMSNorm", domain=_DOMAIN)
def gated_rms_normalization(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each run of the last axis that is as long as `scale` is normalized by itself."""
    if activation not in ("silu", "swish", "sigmoid"):
        raise UnsupportedError(f"activation {activation!r} is not supported")
    if not x.rank or scale.rank != 1:
        raise ShapeError("the input must have an axis, and the scale exactly one")
    groups = x.shape[-1] // scale.size
    guards().equal(groups * scale.size, x.shape[-1], "groups of {} features do not fill {}")
    grouped = reshape(x, [*x.shape[:-1], groups, scale.size])
    normal = reshape(rms_normalization(grouped, scale, epsilon=epsilon), x.shape)
    gate = with_shape(gate, x.shape, "the gate")
    return normal * (sigmoid(gate) if activation == "sigmoid" else swish(gate))
