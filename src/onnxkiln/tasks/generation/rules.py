"""A model's rules for its next token: its folder's settings, as logits processors.

The settings mean what they do in transformers, and apply in the same order.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.notices import warn
from onnxkiln.tasks.generation import processors
from onnxkiln.tasks.generation.processors import LogitsProcessor, at_lengths
from onnxkiln.tasks.settings import Settings, integer, integers, is_integer, number, positive

# What each position at the start of a text must hold: the likeliest of these tokens.
Opening = Mapping[int, Sequence[int]]

_LARGEST = 1e30  # A penalty or a bias, which must not overflow a float32 logit.

# Each of these is another way of decoding, which takes more than one sequence or a secret.
_NOT_APPLIED = ("guidance_scale", "force_words_ids", "watermarking_config")


class Penalties(NamedTuple):
    """A call's own settings. None leaves the model's."""

    repetition: float | None = None
    presence: float | None = None
    frequency: float | None = None
    biases: Mapping[int, float] = {}


def checked_penalties(
    repetition: object, presence: object, frequency: object, biases: object, vocabulary: int
) -> Penalties:
    if not isinstance(biases, Mapping | None):
        raise InputError(f"logit_bias must be a dict of token id to number, not {biases!r:.80}")
    by_id = {}
    for key, bias in (biases or {}).items():
        # JSON has only strings as keys.
        token = int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key
        if not (is_integer(token) and 0 <= token < vocabulary):
            raise InputError(
                f"logit_bias has the key {key!r:.40}, not a token id below {vocabulary}"
            )
        by_id[int(token)] = _argument("a value of logit_bias", bias, _bias)
    return Penalties(
        None if repetition is None else _argument("repetition_penalty", repetition, positive),
        None if presence is None else _argument("presence_penalty", presence, _finite),
        None if frequency is None else _argument("frequency_penalty", frequency, _finite),
        by_id,
    )


def _argument(name: str, value: object, convert: Callable[[object], float]) -> float:
    try:
        return convert(value.item() if isinstance(value, np.generic) else value)
    except (ValueError, OverflowError) as error:
        raise InputError(f"{name} cannot be {value!r:.40}: {error}") from None


class Call(NamedTuple):
    """What the rules need to know of one call."""

    prompt_length: int
    longest: int  # The most tokens that the text may have, with its prompt.
    end_tokens: Collection[int]
    source: Sequence[int]  # The tokens that an encoder was given.
    opening: Opening
    penalties: Penalties = Penalties()

    @property
    def start(self) -> int:
        """The first position that is free. An opening counts as part of the prompt."""
        return max([self.prompt_length, *(position + 1 for position in self.opening)])


class Rules:
    """Reads the settings at once, so that a wrong one is refused before a model is loaded."""

    def __init__(self, settings: Settings) -> None:
        read = settings.read
        self._biases = read("sequence_bias", _biases, {})
        self._source_penalty = read("encoder_repetition_penalty", positive, 1.0)
        self._penalty = read("repetition_penalty", positive, 1.0)
        self._presence = read("presence_penalty", _finite, 0.0)
        self._frequency = read("frequency_penalty", _finite, 0.0)
        self._ngram = read("no_repeat_ngram_size", integer, 0)
        self._source_ngram = read("encoder_no_repeat_ngram_size", integer, 0)
        self._bad_words = read("bad_words_ids", _sequences, [])
        self._min_length = read("min_length", integer, 0)
        self._min_new_tokens = read("min_new_tokens", integer, None)
        self._forced_first = read("forced_bos_token_id", integers, ())
        self._forced_last = read("forced_eos_token_id", integers, ())
        self._removes_invalid = read("remove_invalid_values", bool, False)
        self._decay = read("exponential_decay_length_penalty", _decay, None)
        self._suppressed = read("suppress_tokens", integers, ())
        self._suppressed_first = read("begin_suppress_tokens", integers, ())
        self.stop_strings = read("stop_strings", _strings, [])
        self.forced_ids: Opening = read("forced_decoder_ids", opening, {})
        self.min_p = read("min_p", _share, None)
        self.temperature = 0.0
        self.top_k: int | None = None
        self.top_p: float | None = None
        if read("do_sample", bool, False):
            self.temperature = max(read("temperature", _finite, 1.0), 0.0)
            self.top_k = max(read("top_k", integer, 0), 0) or None
            self.top_p = read("top_p", _share, None) or None
        for key in _NOT_APPLIED:
            if read(key, lambda value: value not in (1, [], {}), False):
                warn(f"{key} of {settings.label} is not applied", once_for=settings.label)

    def processors(self, call: Call) -> list[LogitsProcessor]:
        start = call.start
        forced = [
            at_lengths(_only(position), processors.force_likeliest(tokens))
            for position, tokens in call.opening.items()
            if tokens
        ]
        later = range(start, call.longest)
        rules = self._penalties(call) + self._bounds(call, start)
        return forced + [at_lengths(later, rule) for rule in rules] if forced else rules

    def _penalties(self, call: Call) -> list[LogitsProcessor]:
        """The rules that depend on what the text says."""
        own, found = call.penalties, []
        if own.biases:
            found.append(processors.token_bias(own.biases))
        if self._biases:
            found.append(processors.sequence_bias(self._biases))
        if self._source_penalty != 1 and call.source:
            found.append(processors.repetition_penalty(1 / self._source_penalty, call.source))
        if (penalty := own.repetition or self._penalty) != 1:
            found.append(processors.repetition_penalty(penalty))
        presence = self._presence if own.presence is None else own.presence
        frequency = self._frequency if own.frequency is None else own.frequency
        if presence or frequency:
            found.append(processors.occurrence_penalties(presence, frequency, call.prompt_length))
        if self._ngram > 0:
            found.append(processors.no_repeated_ngram(self._ngram))
        if self._source_ngram > 0 and call.source:
            found.append(processors.no_repeated_ngram(self._source_ngram, call.source))
        if self._bad_words:
            ends = {(token,) for token in call.end_tokens}
            banned = {word: -math.inf for word in self._bad_words if word not in ends}
            found.append(processors.sequence_bias(banned))
        return found

    def _bounds(self, call: Call, start: int) -> list[LogitsProcessor]:
        """The rules that depend only on how long the text is."""
        found = []
        least = self._min_length if self._min_new_tokens is None else start + self._min_new_tokens
        if least > start:
            found.append(at_lengths(range(least), processors.suppress(call.end_tokens)))
        if self._forced_first:
            found.append(at_lengths(_only(1), processors.force(self._forced_first)))
        if self._forced_last:
            found.append(at_lengths(_only(call.longest - 1), processors.force(self._forced_last)))
        if self._removes_invalid:
            found.append(processors.remove_invalid_values)
        if self._decay:
            after, factor = self._decay
            found.append(processors.exponential_decay(start + after, factor, call.end_tokens))
        if self._suppressed:
            found.append(processors.suppress(self._suppressed))
        if self._suppressed_first:
            first = 2 if start == 1 and self._forced_first else start
            found.append(at_lengths(_only(first), processors.suppress(self._suppressed_first)))
        return found


def _only(length: int) -> range:
    return range(length, length + 1)


def opening(pairs: Sequence[tuple[object, object]]) -> dict[int, Sequence[int]]:
    """`forced_decoder_ids` pairs positions with tokens. A null leaves its position free."""
    return {integer(at): () if token is None else (integer(token),) for at, token in pairs}


def _finite(value: object) -> float:
    if not abs(number(value)) < _LARGEST:
        raise ValueError("it is too large")
    return number(value)


def _bias(value: object) -> float:
    return -math.inf if value == -math.inf else _finite(value)


def _share(value: object) -> float:
    if not 0 <= number(value) <= 1:
        raise ValueError("it must be from 0 to 1")
    return number(value)


def _sequences(words: Sequence[object]) -> list[tuple[int, ...]]:
    return [word for word in map(integers, words) if word]


def _biases(pairs: Sequence[tuple[object, object]]) -> dict[tuple[int, ...], float]:
    return {integers(word): number(bias) for word, bias in pairs if word != []}


def _decay(pair: tuple[object, object]) -> tuple[int, float]:
    after, factor = pair
    return integer(after), positive(factor)


def _strings(value: object) -> list[str]:
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) and text for text in texts):
        raise ValueError("it must hold strings that are not empty")
    return texts
