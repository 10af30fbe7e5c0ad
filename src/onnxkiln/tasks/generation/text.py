"""Generated text: tokens as whole characters, and stop strings."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.tasks.settings import is_integer
from onnxkiln.tasks.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # What the bytes of an unfinished character decode to.
_LONGEST_CONTEXT = 8


class Token(NamedTuple):
    """`text` is what this token completes. It is empty in the middle of a character."""

    id: int
    text: str
    logprob: float | None = None  # These two are there if the call asked for `logprobs`.
    top_logprobs: "tuple[Token, ...]" = ()


def with_text(ids: Iterable[int], tokenizer: Tokenizer, before: Sequence[int]) -> Iterator[Token]:
    """Decode each token behind those before it, since they decide its spaces and characters."""
    suffixes = (list(before[-count:]) for count in range(1, _LONGEST_CONTEXT))
    readable = (
        each for each in suffixes if (text := tokenizer.decode(each)) and text[0] != _BROKEN
    )
    window = next(readable, [])
    context, given = len(window), len(tokenizer.decode(window).rstrip(_BROKEN))
    for token in ids:
        window.append(token)
        text = tokenizer.decode(window)
        new = text.rstrip(_BROKEN)[given:]
        given += len(new)
        if new and given == len(text):
            window = (
                window[context:] if _BROKEN not in tokenizer.decode(window[context:]) else window
            )
            context, given = len(window), len(tokenizer.decode(window))
        yield Token(token, new)


def text_after(before: int, token: int, tokenizer: Tokenizer) -> str:
    """A token's text by itself. Without one before it, it could lose its leading space."""
    context = tokenizer.decode([before])
    if not context or _BROKEN in context:
        return tokenizer.decode([token])
    return tokenizer.decode([before, token])[len(context) :]


def speller(special_ids: Mapping[str, int]) -> Callable[[Token], str]:
    """A function that gives a token's text, and spells out a special token, which has none."""
    spellings = {token: text for text, token in special_ids.items()}
    return lambda token: token.text + spellings.get(token.id, "")


def until(
    tokens: Iterable[Token],
    stops: Sequence[str],
    spell: Callable[[Token], str] = lambda token: token.text,
) -> Iterator[Token]:
    """End before the first stop string. Tokens wait for as long as they could be its start."""
    waiting: list[Token] = []
    for token in tokens:
        waiting.append(token)
        text = "".join(map(spell, waiting))
        if starts := [text.index(stop) for stop in stops if stop in text]:
            left = min(starts)
            for each in waiting:
                if left > 0:
                    yield each._replace(text=each.text[:left])
                left -= len(spell(each))
            return
        open_ends = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in stops))
        settled = next(open_ends, len(text))
        while waiting and (settled := settled - len(spell(waiting[0]))) >= 0:
            yield waiting.pop(0)
    yield from waiting


class Stops(NamedTuple):
    """What ends a text, and is not part of it."""

    ids: frozenset[int]
    texts: Sequence[str]

    def cut(self, tokens: Iterable[Token], special_ids: Mapping[str, int]) -> Iterator[Token]:
        """A special token has no text, but a stop string that spells one out does match it."""
        if spelled := [stop for stop in self.texts if any(text in stop for text in special_ids)]:
            tokens = until(tokens, spelled, speller(special_ids))
        tokens = itertools.takewhile(lambda token: token.id not in self.ids, tokens)
        return until(tokens, self.texts) if self.texts else tokens


def stops_of(stop: object, end_tokens: Set[int], stop_strings: Sequence[str]) -> Stops:
    """A call's `stop` adds to the model's own ends, unless it is empty: then nothing is left."""
    if stop is None:
        return Stops(frozenset(end_tokens), stop_strings)
    if isinstance(stop, np.ndarray):
        stop = stop.tolist()
    given: list[Any] = [stop]
    if isinstance(stop, Iterable) and not isinstance(stop, str | bytes):
        given = [*stop]
    texts = [each for each in given if isinstance(each, str) and each]
    ids = {int(each) for each in given if is_integer(each)}
    if not all(each in texts or is_integer(each) for each in given):
        raise InputError(f"stop must hold token ids or strings that are not empty: {stop!r:.80}")
    if not given:
        return Stops(frozenset(), ())
    return Stops(frozenset(ids | end_tokens), [*texts, *stop_strings])
