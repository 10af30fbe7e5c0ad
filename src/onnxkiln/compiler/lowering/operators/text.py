"""Counting the n-grams of integer tokens."""

from collections.abc import Sequence

from onnxkiln.base.errors import ModelError
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import Tensor, constant
from onnxkiln.compiler.tensor.expr import FLOAT32
from onnxkiln.compiler.tensor.maths import minimum
from onnxkiln.sizes.guards import ShapeError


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
    pool_int64s: Sequence[int],
    weights: Sequence[float] = (),
) -> Tensor:
    if tokens.rank not in (1, 2):
        raise ShapeError("the tokens must have rank 1 or 2")
    spans = enumerate(zip(ngram_counts, [*ngram_counts[1:], len(pool_int64s)], strict=True), 1)
    grams = [pool_int64s[at : at + n] for n, (start, stop) in spans for at in range(start, stop, n)]
    if mode not in ("TF", "IDF", "TFIDF") or len(grams) != len(ngram_indexes):
        raise ModelError("the mode must be TF, IDF or TFIDF, and each n-gram needs an index")
    width = max(ngram_indexes, default=-1) + 1
    if min(ngram_indexes, default=0) < 0 or 0 < len(weights) < width:
        raise ModelError("an n-gram's index is negative, or has no weight")
    wanted = range(min_gram_length, max_gram_length + 1)
    columns = [(g, at) for g, at in zip(grams, ngram_indexes, strict=True) if len(g) in wanted]
    results = [(FLOAT32, (*tokens.shape[:-1], width))]
    settings = {"columns": columns, "width": width, "skips": max_skip_count}
    (counts,) = host("text.count_grams", [of_kind(tokens, "i")], results, **settings)
    counts = minimum(counts, 1) if mode == "IDF" else counts
    return counts * constant(weights[:width], FLOAT32) if weights and mode != "TF" else counts
