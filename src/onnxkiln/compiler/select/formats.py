"""Decides the format of every layer. No other part of the compiler does.

`plan_formats` gives each layer of a model a format, before anything is lowered. The search in
`preparation/` may then change that plan. While a layer is lowered, the other functions say what its
format means for each kind of work in it, since not every kind has a kernel in every format.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxkiln.base.cpu import EMULATED_BF16, Cpu
from onnxkiln.base.formats import INT8_FORMATS, Format, FormatPlan, Formats, Precision
from onnxkiln.base.specs import Array, DType
from onnxkiln.compiler.select.products import Geometry, is_bound_by_reading
from onnxkiln.compiler.select.quantized import as_blocks
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.core import Tensor
from onnxkiln.compiler.tensor.evaluate import value
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32
from onnxkiln.compiler.tensor.movement import static
from onnxkiln.graph.analysis.decoder import scores_its_vocabulary
from onnxkiln.graph.analysis.raw_inputs import (
    layer_weights,
    layers_unfit_for_int8,
    layers_unfit_for_int16,
)
from onnxkiln.graph.operators import operator

# A format pays on a CPU that has any one of its features. int8 in blocks needs none, because the
# models that use it wait for memory. NEON multiplies 16-bit integers no faster than floats.
_FEATURES = {
    Format.INT16: {"avx2", "simd128"},
    Format.BF16: {"avx512bf16", "bf16", EMULATED_BF16},
    Format.INT8: {"avx2", "dotprod", "simd128"},
}
# With one of these, int8 runs at four times the rate of float32, and twice that of int16.
_BYTE_DOT_PRODUCTS = {"avxvnni", "avx512vnni", "dotprod"}
# One layer in int8 errs by about this much, so `auto` does not try it for a tighter tolerance.
_LEAST_TOLERANCE_FOR_INT8 = 5e-3
# A convolution over fewer channels than this is an image's first layer: cheap, and sensitive.
_FEWEST_NARROW_CHANNELS = 32
# Rounding an activation costs about what integers save on 40 products with it, so it must be used
# more often than that. A pointwise layer with few weights is better off chained to its neighbours.
_FEWEST_USES, _MOST_SMALL_WEIGHTS = 64, 1 << 14
_FEWEST_FEATURES_FOR_INT16 = 32  # Of a head of attention.


def plan_formats(
    model: ir.Model,
    cpu: Cpu,
    precision: Precision,
    samples: Sequence[Mapping[str, Array]] = (),
    tolerance: float | None = None,
    earlier: Formats | None = None,
) -> FormatPlan:
    """The fastest plan that may hold the tolerance. Only the check can tell whether it does.

    `earlier` holds the formats that a .kiln file's samples chose. They take precedence.
    """
    earlier = earlier or {}
    if precision is not Precision.AUTO:
        default = Format(precision)
    elif samples and (tolerance or 0) >= _LEAST_TOLERANCE_FOR_INT8 and _int8_is_faster(model, cpu):
        default = Format.INT8
    else:
        default = format_in_16_bits(cpu)
    if default is Format.INT8 and is_language_model(model):
        default = Format.INT8_BLOCKS
    if default is Format.F32 or why_unavailable(default, cpu):
        return FormatPlan()
    layers: dict[str, Format] = {}
    if default is not Format.BF16:
        unfit = layers_unfit_for_int16 if default is Format.INT16 else layers_unfit_for_int8
        layers = dict.fromkeys(unfit(model, samples), Format.F32)
    layers |= {name: own for name, own in earlier.items() if not why_unavailable(own, cpu)}
    # A model with only small layers is narrowed all the same, or the request would be ignored.
    only_where_faster = precision is Precision.AUTO or (
        default is not Format.BF16 and _has_a_large_layer(model, FormatPlan(default, layers))
    )
    return FormatPlan(default, layers, only_where_faster, bool(cpu.features & _BYTE_DOT_PRODUCTS))


def format_in_16_bits(cpu: Cpu) -> Format:
    """int16 is as fast as bf16 on the CPUs that have both, and more exact."""
    available = (own for own in (Format.INT16, Format.BF16) if not why_unavailable(own, cpu))
    return next(available, Format.F32)


def why_unavailable(format_: Format, cpu: Cpu) -> str | None:
    """Why the native engine does not compute in a format on this CPU, or None if it does."""
    if format_ is Format.F16:
        return f"the native engine does not compute in {format_}"
    if format_ in _FEATURES and not cpu.features & _FEATURES[format_]:
        return f"{cpu.name} has no {format_} dot-product instructions"
    return None


def why_nothing_is_narrowed(precision: Precision, cpu: Cpu, plan: FormatPlan) -> str | None:
    if plan.default is Format.F32:
        return why_unavailable(Format(precision), cpu)
    why = f"the model has no product that can run in {precision}"
    if plan.kept_in_float32:
        why += ", but for those that read inputs which may be unevenly scaled"
    return why


def _int8_is_faster(model: ir.Model, cpu: Cpu) -> bool:
    """Without byte dot products, it beats int16 only where reading the weights is the cost."""
    return bool(cpu.features & _BYTE_DOT_PRODUCTS) or is_language_model(model)


def _has_a_large_layer(model: ir.Model, plan: FormatPlan) -> bool:
    """Whether some layer surely gains. A 3×3 convolution may be faster by Winograd's method."""
    return any(
        plan.format_of(name) is not Format.F32
        and weights.size > _MOST_SMALL_WEIGHTS
        and min(weights.shape[:2]) >= _FEWEST_USES
        and weights.shape[2:] != (3, 3)
        for name, weights in layer_weights(model).items()
    )


def is_language_model(model: ir.Model) -> bool:
    """Whether a model has weights in blocks, or gives logits for the tokens that it takes.

    Such a model has outlying activations, and its steps of decoding have single rows.
    """
    has_blocks = any(operator(node).block_weights for node in model.graph.all_nodes())
    return has_blocks or scores_its_vocabulary(model)


def product_format(weights: Tensor, geometry: Geometry) -> Format:
    """For a matrix product or a convolution."""
    format_ = _planned()
    if format_ is Format.F32 or (geometry.tap_axes and _is_first_layer(weights)):
        return Format.F32
    if format_ is Format.INT8_BLOCKS and (weights.rank > 2 or geometry.batch):
        format_ = Format.INT8  # Blocks serve only a single matrix.
    if format_ is Format.INT8_BLOCKS:
        return format_
    if _only_where_faster() and not _is_faster(format_, weights, geometry):
        return Format.F32
    return format_ if format_ is Format.BF16 or np.isfinite(value(weights)).all() else Format.F32


def _is_first_layer(weights: Tensor) -> bool:
    return static(weights.shape)[-2] < _FEWEST_NARROW_CHANNELS


def _is_faster(format_: Format, weights: Tensor, geometry: Geometry) -> bool:
    *taps, depth, columns = static(weights.shape)[geometry.summed_axes(weights).start :]
    uses = math.prod(taps) * columns
    is_small = not taps and uses * depth <= _MOST_SMALL_WEIGHTS
    if uses < _FEWEST_USES or depth < _FEWEST_NARROW_CHANNELS or is_small:
        return False
    # In float32, weights that came quantized stay smaller than they would be in 16 bits.
    return format_ in INT8_FORMATS or not (
        is_bound_by_reading(weights, geometry) and as_blocks(weights)
    )


def allows_winograd() -> bool:
    """It saves three quarters of the products, but it is exact enough only in float32."""
    format_ = _planned()
    is_as_fast = format_ in INT8_FORMATS and scope.current().settings.formats.has_fast_int8
    return format_ is Format.F32 or (_only_where_faster() and not is_as_fast)


def attention_format(features: int, is_decoding: bool) -> Format:
    """Attention has no int8 kernel, so a layer in int8 takes 16 bits, except in a language model.

    In int16 keys and values are rounded ahead, which a step of decoding would repeat for its past.
    """
    format_, settings = _planned(), scope.current().settings
    if format_ in INT8_FORMATS:
        has_bf16 = not why_unavailable(Format.BF16, settings.cpu)
        format_ = Format.BF16 if has_bf16 else format_in_16_bits(settings.cpu)
        format_ = Format.F32 if settings.language_model else format_
    is_slower = _only_where_faster() and features < _FEWEST_FEATURES_FOR_INT16
    return Format.F32 if format_ is Format.INT16 and (is_decoding or is_slower) else format_


def packed_format() -> Format:
    """For a product with weights that the model has quantized in blocks.

    In 16 bits they would have to be unpacked, so only a request for bf16 by name does that.
    """
    if (format_ := _planned()) in INT8_FORMATS:
        return Format.INT8_BLOCKS
    return format_ if format_ is Format.BF16 and not _only_where_faster() else Format.F32


def expert_format() -> Format:
    """For a product in which each row chooses its matrix. Only blocks have a kernel in integers."""
    return Format.INT8_BLOCKS if _planned() in INT8_FORMATS else Format.F32


def kv_cache_type(lowered: Formats) -> DType:
    """The type in which a stream keeps float32 keys and values, given the model's formats."""
    return FLOAT32 if set(lowered.values()) <= {Format.F32, Format.INT16} else FLOAT16


def record(format_: Format) -> Format:
    """Note for the report that the present layer uses this format, and return it.

    A layer with several products is listed under the first format that is not float32.
    """
    here = scope.current()
    if here.formats.get(here.origin.name, Format.F32) is Format.F32:
        here.formats[here.origin.name] = format_
    return format_


def _planned() -> Format:
    """The present layer's format. A stand-in for another CPU may lack int16, and uses float32."""
    here = scope.current()
    format_ = here.settings.formats.format_of(here.origin.name)
    is_lacking = format_ is Format.INT16 and why_unavailable(format_, here.settings.cpu)
    return Format.F32 if is_lacking else format_


def _only_where_faster() -> bool:
    return scope.current().settings.formats.only_where_faster
