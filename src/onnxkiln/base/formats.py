"""The precision that a user asks of a model, and the format in which each of its layers computes.

`compiler/select/formats.py` gets from the one to the other. .kiln files store the values of both
enums, so none may change or go.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum


class _Name(StrEnum):
    """Users see these in reports, where they should look like the strings that they equal."""

    def __repr__(self) -> str:
        return repr(self.value)


class Precision(_Name):
    F32 = "f32"
    INT16 = "int16"
    BF16 = "bf16"
    INT8 = "int8"
    F16 = "f16"
    AUTO = "auto"  # For each layer, the fastest format that holds the tolerance.


class Format(_Name):
    """The type in which a layer multiplies. Its inputs and its results are float32 in all."""

    F32 = "f32"
    F16 = "f16"  # Only on a GPU.
    BF16 = "bf16"
    INT16 = "int16"  # One scale for each group of up to 128.
    INT8 = "int8"  # One scale for each group of 64.
    INT8_BLOCKS = "int8-blocks"  # One for each block of 32, in kernels that are made for decoding.


INT8_FORMATS = (Format.INT8, Format.INT8_BLOCKS)

Formats = Mapping[str, Format]  # By the name of a node.


@dataclass(frozen=True)
class FormatPlan:
    """The format that each layer of a cleaned-up model is to be compiled in."""

    default: Format = Format.F32
    layers: Formats = field(default_factory=dict)  # Those that were given a format of their own.
    # Whether a layer stays in float32 if its format would be slower, as it is for small ones.
    only_where_faster: bool = False
    # Whether the CPU has byte dot products. A build that stands in for it must choose alike.
    has_fast_int8: bool = False

    def format_of(self, layer: str) -> Format:
        return self.layers.get(layer, self.default)

    def with_layers(self, layers: Iterable[str], format_: Format) -> "FormatPlan":
        return replace(self, layers={**self.layers, **dict.fromkeys(layers, format_)})

    @property
    def kept_in_float32(self) -> tuple[str, ...]:
        return tuple(sorted(name for name, own in self.layers.items() if own is Format.F32))
