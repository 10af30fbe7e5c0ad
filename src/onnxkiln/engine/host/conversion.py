"""Casts between strings and numbers."""

import numpy as np

from onnxkiln.base.specs import Array

_SPECIAL = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def to_strings(x: Array, *, form: str = ".8g") -> Array:
    """By default floats get eight digits, as on ONNX Runtime."""
    if x.dtype.kind == "f":
        texts = [_SPECIAL.get(text := format(number, form), text) for number in x.ravel().tolist()]
    else:
        texts = [str(int(number)) for number in x.ravel().tolist()]
    return np.array(texts, object).reshape(x.shape)


def from_strings(x: Array, *, dtype: str) -> Array:
    parse = float if np.dtype(dtype).kind == "f" else _whole
    return np.array(list(map(parse, x.ravel().tolist())), dtype).reshape(x.shape)


def _whole(text: str) -> int:
    return int(text.partition(".")[0] or "0") if "." in text else int(text)
