"""Decodes one window of audio: its language, whether it has speech, and its tokens.

A window whose text repeats itself or is unlikely is decoded again, at a higher temperature each
time. The thresholds are those that Whisper was published with.
"""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.runner import Event
from onnxkiln.base.specs import Array
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation import processors
from onnxkiln.tasks.generation.decoder import Encoded
from onnxkiln.tasks.generation.generator import Generator, generate_with, tokenizer_of
from onnxkiln.tasks.generation.whisper import Whisper
from onnxkiln.tasks.settings import integer, integers
from onnxkiln.tasks.speech.timestamps import STEPS_A_SECOND, TimestampRules

_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_COMPRESSION = 2.4
_LEAST_LOGPROB = -1.0
NO_SPEECH = 0.6  # Above this probability, a doubtful window counts as silence.
_USUAL_CONTEXT = 448


class Window(NamedTuple):
    encoded: Encoded  # The encoder's outputs, which all attempts share.
    cancel: Event


class Decoded(NamedTuple):
    tokens: list[int]  # Without the end token.
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float = 0.0


class WindowDecoder:
    def __init__(self, generator: Generator, folder: ModelFolder) -> None:
        self._generator, self._whisper = generator, Whisper(folder)
        self._tokenizer = tokenizer_of(generator)
        start, no_timestamps = self._whisper.start, self._whisper.no_timestamps
        if start is None or no_timestamps is None or not generator.end_tokens:
            raise ModelError(
                f"{folder.label} does not name Whisper's special tokens in its configs"
            )
        self._start, self._end = start, generator.end_tokens[0]
        # In every Whisper, these tokens follow each other.
        self._previous, self._no_speech, _, self.zero = range(no_timestamps - 2, no_timestamps + 2)
        read = folder.generation_settings.read
        self._suppress = processors.suppress(read("suppress_tokens", integers, ()))
        self._latest_start = read("max_initial_timestamp_index", integer, STEPS_A_SECOND)
        self._context = generator.context_limit or _USUAL_CONTEXT
        languages = self._whisper.languages if self._whisper.is_multilingual else {}
        self._codes = {token: name.strip("<|>") for name, token in languages.items()}

    def language_token(self, language: str | None) -> int | None:
        """None if it has to be detected, or if the model knows only English."""
        if not self._codes:
            if language is not None and str(language).lower() not in ("en", "english", "<|en|>"):
                raise InputError(
                    f"the language cannot be {language!r:.60}: the model knows English"
                )
            return None
        try:
            known = self._whisper.opening[1] if language is None else None
            choices = known or self._whisper.language_token(language)
        except ValueError as error:
            raise InputError(f"the language cannot be {language!r:.60}: {error}") from None
        return choices[0] if len(choices) == 1 else None

    def task_tokens(self, task: str | None) -> Sequence[int]:
        if task is None or not self._codes:
            if task not in (None, "transcribe"):
                raise InputError(f"the task cannot be {task!r:.60}: the model only transcribes")
            usual = self._whisper.opening.get(2, ()) if self._codes else ()
            return [token for token in usual if token < self._previous]
        try:
            return self._whisper.task_token(task)
        except (ValueError, TypeError) as error:
            raise InputError(f"the task cannot be {task!r:.60}: {error}") from None

    def code_of(self, language: int | None) -> str | None:
        return "en" if not self._codes else None if language is None else self._codes.get(language)

    def encode_text(self, text: str) -> list[int]:
        """A text that spells out a special token stays text."""
        plain = text.strip().replace("<|", "< |")
        return self._tokenizer.encode(f" {plain}", add_special_tokens=False) if plain else []

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._end])

    def listen(self, window: Window) -> tuple[int | None, float]:
        """The likeliest language, and the probability that nothing is said."""
        seen: list[Array] = []
        self._generate(window, [self._start], [lambda _, logits: seen.append(logits.copy())], 1)
        chances = np.exp(seen[0] - seen[0].max())
        language = max(self._codes, key=lambda token: chances[token], default=None)
        return language, float(chances[self._no_speech] / chances.sum())

    def decode(
        self, window: Window, opening: Sequence[int], before: Sequence[int]
    ) -> Decoded | None:
        """None for a window without speech. `before` are the tokens of the text so far."""
        earlier = [self._previous, *before[1 - self._context // 2 :]] if before else []
        attempts: list[Decoded] = []
        no_speech = 0.0
        for temperature in _TEMPERATURES:
            attempt = self._attempt(window, [*earlier, self._start, *opening], temperature)
            if attempt.avg_logprob < _LEAST_LOGPROB:
                no_speech = no_speech or self.listen(window)[1]
                if no_speech > NO_SPEECH:
                    return None
            elif attempt.compression_ratio <= _MOST_COMPRESSION:
                return attempt._replace(no_speech_prob=no_speech)
            attempts.append(attempt)
        best = max(
            attempts, key=lambda a: (a.compression_ratio <= _MOST_COMPRESSION, a.avg_logprob)
        )
        return best._replace(temperature=_TEMPERATURES[-1], no_speech_prob=no_speech)

    def _attempt(self, window: Window, prompt: list[int], temperature: float) -> Decoded:
        rules = TimestampRules(len(prompt), self._end, self.zero, self._latest_start)
        most = min(self._context // 2, self._context - len(prompt))
        tokens = self._generate(window, prompt, [self._suppress, rules], most, temperature)
        logprob = rules.mean_logprob(tokens[-1] if len(tokens) == most else self._end)
        text = self.text_of(tokens).strip().encode()
        return Decoded(tokens, temperature, logprob, len(text) / len(zlib.compress(text)))

    def _generate(
        self,
        window: Window,
        prompt: list[int],
        rules: Sequence[processors.LogitsProcessor],
        most: int,
        temperature: float = 0.0,
    ) -> list[int]:
        """The seed is fixed, so that a recording always gives the same text."""
        settings: dict[str, Any] = {"seed": 0, "inputs": window.encoded, "cancel": window.cancel}
        arguments = rules, prompt, most, temperature
        answer = generate_with(self._generator, *arguments, rules=False, **settings)
        return [token.id for token in answer]
