"""Operators on strings, and casts between strings and numbers."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxkiln.base.specs import Array

_START, _END = "\x02", "\x03"
UNICODE_FLAG = "(?u)"

_SPECIAL = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def _each_letter(text: str, change: Callable[[str], str]) -> str:
    """As in C, a letter's other case is one letter, whatever stands beside it."""
    if text.isascii():
        return change(text)
    return "".join(new if len(new := change(old)) == 1 else _single(old, change) for old in text)


def _single(letter: str, change: Callable[[str], str]) -> str:
    """Unicode's simple mapping of a letter that Python maps to several, such as İ or ᾳ."""
    if change is str.lower:
        return letter.lower()[0]
    return title if len(title := letter.title()) == 1 else letter


# The C locale changes only ASCII letters, as the methods of bytes do.
_CASES: dict[str, Callable[[str], str]] = {
    "NONE": str,
    "LOWER": lambda text: _each_letter(text, str.lower),
    "UPPER": lambda text: _each_letter(text, str.upper),
    "ASCII NONE": str,
    "ASCII LOWER": lambda text: text.encode().lower().decode(),
    "ASCII UPPER": lambda text: text.encode().upper().decode(),
}


def normalize(texts: Array, *, case: str, stopwords: Sequence[str], stopword_case: str) -> Array:
    """A text is dropped if it equals a stopword once both are in `stopword_case`."""
    key = _CASES[stopword_case]
    kept, dropped = list(texts.flat), set(map(key, stopwords))
    if dropped:
        kept = [text for text in kept if key(text) not in dropped] or [""]
    kept = [*map(_CASES[case], kept)]
    return np.array(kept, object).reshape(*texts.shape[:-1], len(kept))


def concatenate(left: Array, right: Array) -> Array:
    return np.array(left + right, object)


def split(texts: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    def parts_of(text: str) -> list[str]:
        if delimiter:
            return text.split(delimiter, most) if text else []
        return text.strip().split(None, most)

    rows = list(map(parts_of, texts.flat))
    width = max(map(len, rows), default=0)
    parts = np.array([row + [""] * (width - len(row)) for row in rows], object)
    return parts.reshape(*texts.shape, width), np.reshape([*map(len, rows)], texts.shape)


def full_match(texts: Array, *, pattern: str) -> Array:
    matches = re.compile(pattern, re.ASCII).fullmatch
    return np.reshape([matches(text) is not None for text in texts.flat], texts.shape)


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


def token_expression(pattern: str) -> re.Pattern[str]:
    """Classes such as \\w are ASCII as in RE2, unless scikit-learn's flag asks for Unicode."""
    return re.compile(pattern, 0 if pattern.startswith(UNICODE_FLAG) else re.ASCII)


class Tokenizer:
    """Splits texts into the matches of `pattern`, or into what the separators leave of them."""

    def __init__(
        self,
        *,
        case: str,
        pattern: str,
        separators: Sequence[str],
        shortest: int,
        mark: bool,
        pad: str,
    ) -> None:
        self._change = _CASES[case]
        self._separators = list(map(token_expression, separators))
        self._find = self._between_separators if separators else token_expression(pattern).findall
        self._shortest, self._mark, self._pad = shortest, mark, pad

    def __call__(self, texts: Sequence[str]) -> tuple[list[str], int]:
        """The tokens of all the texts, each text's padded to one width, and that width."""
        rows = list(map(self._tokens_of, texts))
        if self._mark and any(rows):
            rows = [[_START, *row, _END] for row in rows]
        if len(rows) == 1:
            return rows[0], len(rows[0])
        width, tokens = max(map(len, rows), default=0), list[str]()
        for row in rows:
            tokens += row
            tokens += [self._pad] * (width - len(row))
        return tokens, width

    def _tokens_of(self, text: str) -> list[str]:
        tokens = self._find(self._change(text))
        if self._shortest == 1:  # No expression matches an empty text.
            return tokens
        return [token for token in tokens if len(token) >= self._shortest]

    def _between_separators(self, text: str) -> list[str]:
        tokens, shortest = [text], self._shortest
        for separator in self._separators:
            tokens = [t for token in tokens for t in separator.split(token) if len(t) >= shortest]
        return tokens


def tokenize(texts: Array, **settings: Any) -> Array:
    """Each text's tokens along a new last axis."""
    tokens, width = Tokenizer(**settings)(texts.ravel().tolist())
    return np.array(tokens, object).reshape(*texts.shape, width)
