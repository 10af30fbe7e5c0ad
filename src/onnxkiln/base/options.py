"""The options that change what preparing makes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxkiln.base.specs import Array


@dataclass(frozen=True)
class Options:
    """The options of `load` in one checked spelling. `threads` and the like are not among them."""

    target: str = "auto"
    precision: str = "f32"
    shapes: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)
    providers: tuple[tuple[str, Mapping[str, str]], ...] = ()
    require_device: bool | None = None
    samples: Sequence[Mapping[str, Array]] = ()
    tolerance: float | None = None
    skip: frozenset[str] = frozenset()
    cpu: str | None = None
