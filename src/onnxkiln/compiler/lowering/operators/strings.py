"""The standard's operators on strings. They run on the host, between kernels."""

import re
import warnings
from collections.abc import Sequence

from onnxkiln.base.errors import ModelError, UnsupportedError
from onnxkiln.compiler.lowering.registry import lowers
from onnxkiln.compiler.lowering.types import of_kind
from onnxkiln.compiler.tensor.control import host
from onnxkiln.compiler.tensor.core import CaseOf, Tensor
from onnxkiln.compiler.tensor.expr import BOOL, INT64, STRING
from onnxkiln.compiler.tensor.scope import guards
from onnxkiln.graph.operators.shape_rules import broadcast_shapes
from onnxkiln.sizes.dims import Dim
from onnxkiln.sizes.guards import ShapeError

# What Python spells otherwise than RE2, and what it cannot spell: named classes, the flags for
# either case and for lines, and a count with no lower end.
_SPACES = r"\t\n\f\r "
_IN_PYTHON = {"$": r"\Z", r"\z": r"\Z", r"\s": f"[{_SPACES}]", r"\S": f"[^{_SPACES}]"}
_ONLY_IN_RE2 = re.compile(r"\[:|\(\?[a-z]*[im]|\{,")
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^]\\])*\]|.", re.DOTALL)
# How Python refuses a pattern: for its syntax, its flags, a huge count or deep nesting.
PATTERN_ERRORS = (re.error, Warning, ValueError, OverflowError, RecursionError)


@lowers("StringNormalizer", since=10)
def string_normalizer(
    texts: Tensor,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Tensor:
    if case_change_action not in ("LOWER", "UPPER", "NONE"):
        raise ModelError(f"case_change_action={case_change_action!r} is not valid")
    letters = "ASCII " if locale in ("C", "POSIX") else ""
    if locale and not letters and not locale.startswith(("en", "C.")):
        raise UnsupportedError(f'the locale "{locale}" is not supported')
    if texts.rank not in (1, 2):
        raise ShapeError("the texts must have rank 1 or 2")
    if texts.rank == 2:
        guards().equal(texts.shape[0], 1, "the texts must be one row, not {}")
    results = [(STRING, [*texts.shape[:-1], "kept" if stopwords else texts.shape[-1]])]
    case, stopword_case = (
        letters + case_change_action,
        "NONE" if is_case_sensitive else f"{letters}LOWER",
    )
    settings = {"case": case, "stopwords": stopwords, "stopword_case": stopword_case}
    (normalized,) = host("strings.normalize", [of_kind(texts, STRING.kind)], results, **settings)
    if not stopwords:
        normalized.known_as = CaseOf(texts, case)
    return normalized


@lowers("StringConcat", since=20)
def string_concat(left: Tensor, right: Tensor) -> list[Tensor]:
    inputs = [of_kind(left, STRING.kind), of_kind(right, STRING.kind)]
    shape = broadcast_shapes(guards(), left.shape, right.shape)
    return host("strings.concatenate", inputs, [(STRING, shape)])


@lowers("StringSplit", since=20)
def string_split(texts: Tensor, *, delimiter: str = "", maxsplit: int = -1) -> list[Tensor]:
    inputs, shape = [of_kind(texts, STRING.kind)], texts.shape
    parts: list[Dim | str] = [*shape, "parts"]
    return host(
        "strings.split",
        inputs,
        [(STRING, parts), (INT64, shape)],
        delimiter=delimiter,
        most=maxsplit,
    )


@lowers("RegexFullMatch", since=20)
def regex_full_match(texts: Tensor, *, pattern: str = "") -> list[Tensor]:
    translated = "".join(_IN_PYTHON.get(token, token) for token in _TOKEN.findall(pattern))
    try:
        with warnings.catch_warnings(action="error"):
            re.compile(translated, re.ASCII)
    except PATTERN_ERRORS as error:
        raise UnsupportedError(f'the pattern "{pattern}" is not understood: {error}') from None
    if _ONLY_IN_RE2.search(pattern):
        raise UnsupportedError(f'the pattern "{pattern}" has syntax that only RE2 reads rightly')
    results = [(BOOL, texts.shape)]
    return host("strings.full_match", [of_kind(texts, STRING.kind)], results, pattern=translated)
