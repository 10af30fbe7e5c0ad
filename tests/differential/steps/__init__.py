"""The steps that grow a random graph. Each takes the sketch, and adds an operator or a pattern."""

from tests.differential.steps import (  # noqa: F401
    arithmetic,
    control,
    extremes,
    images,
    indexing,
    layers,
    movement,
    quantized,
)
from tests.differential.steps.registry import grow

__all__ = ["grow"]
