"""The standard's operators on strings."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from onnxkiln.base.specs import Array


def _each_letter(text: str, change: Callable[[str], str]) -> str:
    """As in C, a letter's other case is one letter, whatever stands beside it."""
    if text.isascii():
        return change(text)
    return "".join(new if len(new := change(old)) == 1 else old for old in text)


def normalize(texts: Array, *, case: str, stopwords: Sequence[str], exact: bool) -> Array:
    def key(text: str) -> str:
        return text if exact else _each_letter(text, str.lower)

    kept, dropped = list(texts.flat), set(map(key, stopwords))
    if dropped:
        kept = [text for text in kept if key(text) not in dropped] or [""]
    if case != "NONE":
        kept = [_each_letter(text, str.lower if case == "LOWER" else str.upper) for text in kept]
    return np.array(kept, object).reshape(*texts.shape[:-1], len(kept))


def concatenate(left: Array, right: Array) -> Array:
    return np.array(left + right, object)


def split(texts: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    def parts_of(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, most) if text else []
        if not (words := text.strip(" ")):  # Only spaces part words, and a run of them is one.
            return []
        return re.split(" +", words, maxsplit=max(most, 0)) if most else [words]

    rows = list(map(parts_of, texts.flat))
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return parts.reshape(*texts.shape, width), np.reshape([*map(len, rows)], texts.shape)


def full_match(texts: Array, *, pattern: str) -> Array:
    matches = re.compile(pattern, re.ASCII).fullmatch
    return np.reshape([matches(text) is not None for text in texts.flat], texts.shape)
