"""Decides the format of every layer. No other part of the compiler does.

`plan_formats` gives each layer of a model a format, before anything is lowered. The search in
`preparation/` may then change that plan. While a layer is lowered, the other functions say what its
format means for each kind of work in it, since not every kind has a kernel in every format.
"""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxkiln.base.cpu import EMULATED_BF16, Cpu
from onnxkiln.base.formats import Format, FormatPlan, Formats, Precision
from onnxkiln.base.specs import Array, DType
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.expr import FLOAT16, FLOAT32
from onnxkiln.graph.analysis.decoder import scores_its_vocabulary
from onnxkiln.graph.analysis.raw_inputs import layers_unfit_for_int8

# A format pays on a CPU that has any one of its features. int8 in blocks needs none, because the
# models that use it wait for memory.
_FEATURES = {
    Format.BF16: {"avx512bf16", "bf16", EMULATED_BF16},
    Format.INT8: {"avx2", "dotprod"},
}
_INT8 = (Format.INT8, Format.INT8_BLOCKS)
# A convolution over fewer channels than this is an image's first layer: cheap, and sensitive.
_FEWEST_NARROW_CHANNELS = 32


def plan_formats(
    model: ir.Model,
    cpu: Cpu,
    precision: Precision,
    samples: Sequence[Mapping[str, Array]] = (),
    earlier: Formats | None = None,
) -> FormatPlan:
    """`earlier` holds the formats that a .kiln file's samples chose. They take precedence."""
    default, earlier = Format(precision), earlier or {}
    if default is Format.INT8 and (
        is_language_model(model) or Format.INT8_BLOCKS in earlier.values()
    ):
        default = Format.INT8_BLOCKS
    if why_unavailable(default, cpu):
        return FormatPlan()
    unfit = layers_unfit_for_int8(model, samples) if default in _INT8 else ()
    repeated = {name: own if own is Format.F32 else default for name, own in earlier.items()}
    return FormatPlan(default, dict.fromkeys(unfit, Format.F32) | repeated)


def why_unavailable(format_: Format, cpu: Cpu) -> str | None:
    """Why the native engine does not compute in a format on this CPU, or None if it does."""
    if format_ is Format.F16:
        return f"the native engine does not compute in {format_}"
    if format_ in _FEATURES and not cpu.features & _FEATURES[format_]:
        return f"{cpu.name} has no {format_} dot-product instructions"
    return None


def is_language_model(model: ir.Model) -> bool:
    """Whether a model has weights in blocks, or gives logits for the tokens that it takes.

    Such a model has outlying activations, which one int8 scale for a whole row cannot serve.
    """
    has_blocks = any(node.op_type == "MatMulNBits" for node in model.graph.all_nodes())
    return has_blocks or scores_its_vocabulary(model)


def matrix_format(*, is_stacked: bool) -> Format:
    """For a product with one matrix of weights, or with a stack of them."""
    planned = _planned()
    return Format.INT8 if planned is Format.INT8_BLOCKS and is_stacked else planned


def convolution_format(channels: int) -> Format:
    """For a convolution whose window has several pixels, each with this many channels."""
    if channels < _FEWEST_NARROW_CHANNELS:
        return Format.F32
    # A convolution quantizes its input with one scale per image, which is too coarse for a model
    # that needs blocks.
    return _bf16_if_available() if _planned() is Format.INT8_BLOCKS else _planned()


def attention_format() -> Format:
    """Attention has no int8 kernel. It takes bf16 instead, except in a language model."""
    planned = _planned()
    if planned in _INT8:
        return Format.F32 if scope.current().settings.language_model else _bf16_if_available()
    return planned


def packed_format() -> Format:
    """For a product with weights that the model has quantized in blocks."""
    return Format.INT8_BLOCKS if _planned() in _INT8 else _planned()


def kv_cache_type(lowered: Formats) -> DType:
    """The type in which a stream keeps float32 keys and values, given the model's formats."""
    return FLOAT32 if set(lowered.values()) <= {Format.F32} else FLOAT16


def record(format_: Format) -> Format:
    """Note for the report that the present layer uses this format, and return it.

    A layer with several products is listed under the first format that is not float32.
    """
    here = scope.current()
    if here.formats.get(here.origin.name, Format.F32) is Format.F32:
        here.formats[here.origin.name] = format_
    return format_


def _planned() -> Format:
    here = scope.current()
    return here.settings.formats.format_of(here.origin.name)


def _bf16_if_available() -> Format:
    return Format.F32 if why_unavailable(Format.BF16, scope.current().settings.cpu) else Format.BF16
