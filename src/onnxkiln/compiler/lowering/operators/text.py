"""Splitting texts into tokens, and counting their n-grams."""

import json
import re
import warnings
from collections.abc import Sequence

import numpy as np

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.base.specs import Array
from onnxkiln.compiler.lowering.operators.strings import PATTERN_ERRORS
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.tensor import scope
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import CaseOf, Input, Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT32, INT64, STRING, Op
from onnxkiln.compiler.tensor.maths import minimum
from onnxkiln.compiler.tensor.movement import full, reshape, row_major, take
from onnxkiln.compiler.tensor.operations import Assembly, Piece
from onnxkiln.compiler.tensor.strings import string_numbers
from onnxkiln.compiler.tensor.tables import find, pick
from onnxkiln.engine.header import Tokens
from onnxkiln.engine.host.strings import UNICODE_FLAG, token_expression
from onnxkiln.sizes import dims
from onnxkiln.sizes.guards import ShapeError

_MOST_PATTERNS = 64  # Of lengths of grams and their skips. Each is a few kernels.


@lowers("Tokenizer", domain="com.microsoft")
def tokenizer(
    texts: Tensor,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Tensor:
    if texts.dtype != STRING or texts.rank not in (1, 2):
        raise ShapeError("the texts must be strings of rank 1 or 2")
    if not (separators or tokenexp) or mincharnum < 1:
        raise ModelError("it needs separators or tokenexp, and a positive mincharnum")
    if separators == ("",) or (tokenexp == "." and not separators):
        separators, tokenexp = (), "(?s)."
    else:
        for expression in separators or [tokenexp]:
            _check_expression(expression)
    texts, case = texts.known_as if isinstance(texts.known_as, CaseOf) else (texts, "NONE")
    settings = {
        "case": case,
        "pattern": tokenexp,
        "separators": separators,
        "shortest": mincharnum,
        "mark": bool(mark),
        "pad": pad_value,
    }
    string_numbers(pad_value)  # A run finds the numbers of the model's own strings fastest.
    if not isinstance(source := row_major(texts), Input) or source.default is not None:
        return host("strings.tokenize", [texts], [(STRING, (*texts.shape, "tokens"))], **settings)[
            0
        ]
    current = scope.current()
    name = f"{source.name}[tokens {len(current.token_inputs)}]"
    tokens = Input(name, STRING, (texts.size, dims.symbol(name)), None)
    current.token_inputs[tokens] = Tokens(source.name, json.dumps(settings), current.origin.name)
    return reshape(tokens, (*texts.shape, tokens.shape[1]))


def _check_expression(expression: str) -> None:
    """RE2 takes the longest match and Python the first, so allow only what leaves no choice."""
    outline = re.sub(r"\\.|\[\^?\]?(\\.|[^\]\\])*\]", "x", expression.removeprefix(UNICODE_FLAG))
    try:
        with warnings.catch_warnings(action="error"):
            matches_nothing = token_expression(expression).fullmatch("")
    except PATTERN_ERRORS as error:
        raise UnsupportedError(
            f'the expression "{expression}" is not understood: {error}'
        ) from None
    if matches_nothing or re.search(r"[|($]|[*+?}]\?", outline) or "[:" in expression:
        raise UnsupportedError(f'the expression "{expression}" may match in more than one way')


@lowers("TfIdfVectorizer")
def tf_idf_vectorizer(
    tokens: Tensor,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Tensor:
    if tokens.rank not in (1, 2):
        raise ShapeError("the tokens must have rank 1 or 2")
    pool = string_numbers(pool_strings) if pool_strings else np.array(pool_int64s, INT64)
    vocabulary, pool = np.unique(pool, return_inverse=True)
    parts = list(enumerate(np.split(pool, ngram_counts)[1:], 1))
    if any(len(part) % length for length, part in parts):
        raise ModelError("ngram_counts does not divide the pool into whole n-grams")
    *starts, count = np.cumsum([0, *(len(part) // length for length, part in parts)])
    if mode not in ("TF", "IDF", "TFIDF") or count != len(ngram_indexes):
        raise ModelError("the mode must be TF, IDF or TFIDF, and each n-gram needs an index")
    width = max(ngram_indexes, default=-1) + 1
    if min(ngram_indexes, default=0) < 0 or 0 < len(weights) < width:
        raise ModelError("an n-gram's index is negative, or has no weight")
    if (len(parts) - 1) * (max_skip_count + 1) > _MOST_PATTERNS:
        raise UnsupportedError("it has too many lengths of n-grams and of skips")

    # What is no known gram is counted in one more column.
    shape, words = (*tokens.shape[:-1], width + 1), find(tokens, vocabulary)
    pieces = [Piece(full(shape, 0, FLOAT32), lambda index: index)]
    for (length, part), start in zip(parts, starts, strict=True):
        if len(part) and min_gram_length <= length <= max_gram_length:
            grams = part.reshape(-1, length)
            columns = np.append(ngram_indexes[start : start + len(grams)], width)
            for step in range(1, 2 + (max_skip_count if length > 1 else 0)):
                found = _find_grams(words, len(vocabulary), grams, step)
                pieces.append(_one_more(pick(columns, found)))
    counts = take(Assembly(FLOAT32, shape, pieces, None), tokens.rank - 1, 0, width)
    counts = minimum(counts, 1) if mode == "IDF" else counts
    return counts * constant(weights[:width], FLOAT32) if weights and mode != "TF" else counts


def _find_grams(words: Tensor, unknown: int, grams: Array, step: int) -> Tensor:
    """Which gram starts at each word, or their count if none does. Its words are `step` apart."""
    axis, length = words.rank - 1, grams.shape[1]
    starts = dims.maximum(words.shape[axis] - (length - 1) * step, 0)
    found, prefixes = full((), 0, INT64), np.zeros(len(grams), INT64)
    for member in range(length):
        keys = prefixes * (unknown + 1) + grams[:, member]
        if member < length - 1:
            keys, prefixes = np.unique(keys, return_inverse=True)
        first = dims.minimum(member * step, words.shape[axis])
        found = find(found * (unknown + 1) + take(words, axis, first, starts), keys)
    return found


def _one_more(columns: Tensor) -> Piece:
    ones = full(columns.shape, 1, FLOAT32)
    return Piece(ones, lambda index: [*index[:-1], columns.at(index).lookup], Op.ADD)
