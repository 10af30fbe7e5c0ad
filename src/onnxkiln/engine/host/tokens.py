"""Splitting texts into tokens."""

import re
from collections.abc import Sequence

import numpy as np

from onnxkiln.base.specs import Array

_START, _END = "\x02", "\x03"


def tokenize(
    texts: Array, *, pattern: str, separators: Sequence[str], shortest: int, mark: bool, pad: str
) -> Array:
    """Each text's tokens along a new last axis: matches of `pattern`, or what separators leave."""
    if separators:
        expressions = [re.compile(separator, re.ASCII) for separator in separators]
        rows = [_split(text, expressions, shortest) for text in texts.ravel().tolist()]
    else:
        find = re.compile(pattern, re.ASCII).findall
        rows = [[t for t in find(text) if len(t) >= shortest] for text in texts.ravel().tolist()]
    if mark and any(rows):
        rows = [[_START, *row, _END] for row in rows]
    width = max(map(len, rows), default=0)
    tokens = [token for row in rows for token in row + [pad] * (width - len(row))]
    return np.array(tokens, object).reshape(*texts.shape, width)


def _split(text: str, separators: Sequence[re.Pattern[str]], shortest: int) -> list[str]:
    tokens = [text]
    for separator in separators:
        tokens = [t for token in tokens for t in separator.split(token) if len(t) >= shortest]
    return tokens
