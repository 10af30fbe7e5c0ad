"""Operators that run as NumPy calls between kernels: the rare, and those that define sizes."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxkiln.base.specs import Array

ORT_STEP = "delegated.run"


def call(name: str, inputs: Sequence[Array | None], attributes: Mapping[str, Any]) -> list[Array]:
    """Call `module.function` of this package. Bad inputs raise ValueError or IndexError."""
    module, _, function = name.partition(".")
    home = importlib.import_module(f"onnxkiln.engine.host.{module}")
    with np.errstate(all="ignore"):
        results = getattr(home, function)(*inputs, **attributes)
    return list(results) if isinstance(results, tuple | list) else [results]
