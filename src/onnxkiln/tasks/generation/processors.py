"""Logits processors: each changes the logits of the next token, in place, before it is chosen.

A processor keeps no state. What it does depends only on the tokens so far, so a step can be redone.
"""

import collections
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import numpy as np

from onnxkiln.base.specs import Array

LogitsProcessor = Callable[[Sequence[int], Array], None]


def suppress(banned: Collection[int]) -> LogitsProcessor:
    ids = np.fromiter(banned, np.int64)

    def process(tokens: Sequence[int], logits: Array) -> None:
        logits[_known(ids, logits)] = -np.inf

    return process


def force(allowed: Collection[int]) -> LogitsProcessor:
    """Leave only these tokens, all equally likely."""
    ids = np.fromiter(allowed, np.int64)

    def process(tokens: Sequence[int], logits: Array) -> None:
        logits.fill(-np.inf)
        logits[_known(ids, logits)] = 0

    return process


def force_likeliest(allowed: Collection[int]) -> LogitsProcessor:
    """Leave only the likeliest of these tokens, whatever the temperature."""
    ids = np.fromiter(allowed, np.int64)

    def process(tokens: Sequence[int], logits: Array) -> None:
        known = _known(ids, logits)
        force(known[np.argsort(-logits[known], kind="stable")[:1]])(tokens, logits)

    return process


def at_lengths(lengths: range, processor: LogitsProcessor) -> LogitsProcessor:
    """Apply a processor only while the text, with its prompt, has one of these lengths."""

    def process(tokens: Sequence[int], logits: Array) -> None:
        if len(tokens) in lengths:
            processor(tokens, logits)

    return process


def repetition_penalty(penalty: float, source: Sequence[int] | None = None) -> LogitsProcessor:
    """Make the tokens of `source`, or else of the text so far, less likely by a factor."""

    def process(tokens: Sequence[int], logits: Array) -> None:
        seen = _known(np.array(tokens if source is None else source, np.int64), logits)
        scores = logits[seen]
        logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)

    return process


def occurrence_penalties(presence: float, frequency: float, start: int) -> LogitsProcessor:
    """OpenAI's: lower a logit once if its token occurs from `start` on, and once for each time."""

    def process(tokens: Sequence[int], logits: Array) -> None:
        seen, counts = np.unique(
            _known(np.array(tokens[start:], np.int64), logits), return_counts=True
        )
        logits[seen] -= presence + frequency * counts

    return process


def token_bias(biases: Mapping[int, float]) -> LogitsProcessor:
    ids, values = np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)

    def process(tokens: Sequence[int], logits: Array) -> None:
        known = ids < len(logits)
        logits[ids[known]] += values[known]

    return process


def no_repeated_ngram(size: int, source: Sequence[int] | None = None) -> LogitsProcessor:
    """Ban each token that would complete an n-gram of `source`, or else of the text so far."""

    def process(tokens: Sequence[int], logits: Array) -> None:
        text = np.array(tokens if source is None else source, np.int64)
        if len(text) < size or len(tokens) < size - 1:
            return
        starts = np.arange(len(text) - size + 1)
        for offset, token in enumerate(tokens[len(tokens) - size + 1 :]):
            starts = starts[text[starts + offset] == token]
        logits[_known(text[starts + size - 1], logits)] = -np.inf

    return process


def sequence_bias(biases: Mapping[tuple[int, ...], float]) -> LogitsProcessor:
    """Add a bias to the last token of each sequence, where the text ends with the rest of it."""
    endings = collections.defaultdict[tuple[int, ...], list[tuple[int, float]]](list)
    for sequence, bias in biases.items():
        endings[sequence[:-1]].append((sequence[-1], bias))
    lengths = sorted(set(map(len, endings)))

    def process(tokens: Sequence[int], logits: Array) -> None:
        # As in transformers, a sequence that would start at the very first token does not count.
        for start in (len(tokens) - length for length in lengths if length < len(tokens)):
            for token, bias in endings.get(tuple(tokens[start:]), ()):
                if 0 <= token < len(logits):
                    logits[token] += bias

    return process


def exponential_decay(start: int, factor: float, end_tokens: Iterable[int]) -> LogitsProcessor:
    """Make the end tokens likelier with each token by which the text is longer than `start`."""
    ids = np.fromiter(end_tokens, np.int64)

    def process(tokens: Sequence[int], logits: Array) -> None:
        if len(tokens) > start:
            ends = _known(ids, logits)
            ends = ends[np.isfinite(logits[ends])]  # One that is banned stays so.
            with np.errstate(over="ignore"):
                growth = np.float64(factor) ** (len(tokens) - start) - 1
                raised = logits[ends] + np.abs(logits[ends]) * growth
            logits[ends] = np.minimum(raised, np.finfo(logits.dtype).max)

    return process


def remove_invalid_values(tokens: Sequence[int], logits: Array) -> None:
    np.nan_to_num(logits, copy=False)


def _known(ids: Array, logits: Array) -> Array:
    """Configs often name tokens that the model has no logit for."""
    return ids[(ids >= 0) & (ids < len(logits))]
