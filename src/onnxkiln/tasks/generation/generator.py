"""`Generator`: from an export folder and a prompt to tokens."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.base.notices import warn
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Event, Request, start_watch
from onnxkiln.base.signature import listed
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.chat import ChatTemplate
from onnxkiln.tasks.generation.decoder import Decoder, Encoder
from onnxkiln.tasks.generation.rules import Call, Opening, Rules
from onnxkiln.tasks.generation.sampling import Sampler
from onnxkiln.tasks.generation.steps import Generation, Steps
from onnxkiln.tasks.generation.text import Stops, Token, with_text
from onnxkiln.tasks.generation.whisper import Whisper, is_whisper
from onnxkiln.tasks.settings import integers, is_integer
from onnxkiln.tasks.tokenizer import Tokenizer, if_any

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Array | None
Stop = int | str | Iterable[int | str] | None

_CONTEXT_LIMITS = ("context_length", "max_target_positions", "max_position_embeddings")
_DECODER_ONLY_LIMITS = ("n_positions", "n_ctx", "max_seq_len", "max_sequence_length")


class Generator:
    """Generates tokens with an exported decoder. Calls from several threads run as one batch.

    Args:
        model: An export folder, `hf://owner/repo[/folder]`, or one .onnx or .kiln file in either.
        load_options: The options of `load`. `shapes` and `samples` go to the decoder alone.
    """

    def __init__(self, model: str | os.PathLike[str], **load_options: Any) -> None:
        self._folder = folder = ModelFolder(model, load_options.get("cache_dir"))
        models = folder.models()
        limits = _CONTEXT_LIMITS if models.encoder else _CONTEXT_LIMITS + _DECODER_ONLY_LIMITS
        self._limit = folder.settings.first_integer(*limits)
        self._end_tokens = folder.settings.read("eos_token_id", integers, ())
        self._rules = Rules(folder.generation_settings)
        self._whisper = Whisper(folder) if models.encoder and is_whisper(folder) else None
        # Not cached_property, which in Python 3.11 has a lock that a forked child may find held.
        self._tokenizer = tokenizer = functools.cache(lambda: Tokenizer(folder))
        self._tokenizer_if_any = functools.cache(lambda: if_any(folder, tokenizer))
        self._template = functools.cache(lambda: ChatTemplate(folder, tokenizer()))
        declared = folder.settings.read("decoder.inputs", dict, {})
        usual = {str(v): k for k, v in declared.items()}  # onnxruntime-genai may rename them.
        self._encoder: Encoder | None = None
        self._first: Decoder | None = None
        with contextlib.ExitStack() as opened:
            sessions = _load_all([name for name in reversed(models) if name], load_options, opened)
            earlier: list[TensorSpec] = []
            if models.encoder:
                self._encoder = Encoder(next(sessions))
                earlier += self._encoder.outputs
            if models.first_decoder:
                self._first = Decoder(next(sessions), models.first_decoder, earlier, usual)
                earlier += self._first.session.outputs
            self._decoder = Decoder(next(sessions), models.decoder, earlier, usual)
            self._steps = Steps(self._decoder)
            self._opened = opened.pop_all()
        self._closed = False

    @property
    def target(self) -> str:
        """What runs the decoder: "native", "ort" or "webgpu"."""
        return self._decoder.session.target

    @property
    def report(self) -> Report:
        """The decoder's report: the rewrites made and declined, the check, and any fallback."""
        return self._decoder.session.report

    @property
    def context_limit(self) -> int | None:
        """The most tokens that a prompt and its continuation may have, if the folder says."""
        return self._limit

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """The ids with which the model ends a text."""
        if self._end_tokens:
            return self._end_tokens
        tokenizer = self._tokenizer_if_any()
        return tokenizer.end_tokens() if tokenizer else ()

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        inputs: Mapping[str, Any] | None = None,
        cancel: Event | None = None,
        timeout: float | None = None,
    ) -> Iterator[Token]:
        """Yield each new token, with its `id` and the `text` that it adds.

        Args:
            prompt: Token ids, a string, or chat messages. An encoder of text takes it, unless
                `inputs` are given. Then it is the start of the decoder's text, and may be None.
            max_new_tokens: The most tokens to yield. Generating also ends at the context limit.
            temperature: 0 always takes the likeliest token.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Sample among the fewest tokens that have this much probability.
            seed: The same seed gives the same tokens.
            stop: Token ids or strings, which end the text and are not part of it. They add
                to the model's end tokens. With () nothing ends the text but its length.
            inputs: The encoder's inputs, such as Whisper's "input_features".
            cancel: An Event. Once it is set, the iterator raises Cancelled.
            timeout: Seconds from this call, after which the iterator raises Cancelled.
        """
        if self._closed:
            raise KilnError("the generator is closed")
        if not is_integer(max_new_tokens) or max_new_tokens < 0:
            raise InputError(
                f"max_new_tokens must be a whole number, 0 or more, not {max_new_tokens!r}"
            )
        sampler = Sampler(temperature, top_k, top_p, seed)
        prompt = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        encoding, tokens, opening = self._begin(prompt, inputs)
        ends = {*self.end_tokens, *(self._template().end_tokens if _is_chat(prompt) else ())}
        stops = self._stops(stop, ends)
        tokenizer = self._tokenizer() if stops.texts else self._tokenizer_if_any()
        longest = len(tokens) + int(max_new_tokens)
        if self._limit is not None:
            if len(tokens) >= self._limit:
                raise InputError(
                    f"the prompt has {len(tokens):,} tokens, which leaves no room in the model's "
                    f"context of {self._limit:,}"
                )
            longest = min(longest, self._limit)
        is_watched = timeout is not None or cancel is not None
        watch = start_watch("generating", timeout, cancel, None) if is_watched else None
        source = np.ravel(encoding.inputs.get("input_ids", ())).tolist() if encoding else ()
        processors = self._rules.processors(Call(len(tokens), longest, ends, source, opening))
        generation = Generation(list(tokens), longest, processors, sampler, stops.ids, watch)

        def run() -> Iterator[Token]:
            if not max_new_tokens:
                return
            state = self._run_earlier_models(generation, encoding)
            with contextlib.closing(self._steps.tokens(generation, state)) as ids:
                if tokenizer is None:
                    yield from stops.cut((Token(token, "") for token in ids), {})
                else:
                    yield from stops.cut(with_text(ids, tokenizer, tokens), tokenizer.special_ids)

        return run()

    def close(self) -> None:
        """Let go of the models. Iterators that have not ended raise at their next step."""
        self._closed = True
        self._opened.close()
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stops(self, stop: Stop, ends: set[int]) -> Stops:
        if stop is None:
            if not ends:
                warn(
                    f"{self._folder.label} names no end token in a config.json or a tokenizer, so "
                    "the text will only end at max_new_tokens. Pass stop= to name one.",
                    once_for=self._folder.label,
                )
            return Stops(frozenset(ends), self._rules.stop_strings)
        if isinstance(stop, np.ndarray):
            stop = stop.tolist()
        given = (
            list(stop)
            if isinstance(stop, Iterable) and not isinstance(stop, str | bytes)
            else [stop]
        )
        texts = [each for each in given if isinstance(each, str) and each]
        ids = {int(each) for each in given if is_integer(each)}
        if not all(each in texts or is_integer(each) for each in given):
            raise InputError(
                f"stop must hold token ids or strings that are not empty: {stop!r:.80}"
            )
        if not given:
            return Stops(frozenset(), ())
        return Stops(frozenset(ids | ends), [*texts, *self._rules.stop_strings])

    def _begin(
        self, prompt: Prompt, inputs: Mapping[str, Any] | None
    ) -> tuple[Request | None, list[int], Opening]:
        """The encoder's request, the decoder's first tokens, and those that must follow them."""
        encoder = self._encoder
        if encoder is None:
            if inputs is not None:
                raise InputError(f"inputs are for an encoder, and {self._folder.label} has none")
            return None, self._not_empty(self._encode(prompt, add_special_tokens=True)), {}
        if inputs is None:
            if not encoder.takes_tokens:
                names = listed([spec.name for spec in encoder.session.inputs])
                raise InputError(f"the encoder takes {names}: pass that in inputs=")
            source = self._not_empty(self._encode(prompt, add_special_tokens=True))
            prompt, inputs = None, {"input_ids": [source]}
        tokens = self._encode(prompt, add_special_tokens=False)
        if self._whisper:
            start, opening = self._whisper.start, self._whisper.opening
            is_started = start in tokens  # The text of an earlier recording may come before it.
        else:
            start = self._folder.settings.first_integer("decoder_start_token_id", "bos_token_id")
            opening, is_started = self._rules.forced_ids, tokens[:1] == [start]
        if start is None and not tokens:
            raise ModelError(
                f"{self._folder.label} names no decoder_start_token_id in a config.json. "
                "Pass the encoder's inputs in inputs=, and the first token as the prompt."
            )
        first = [] if start is None or is_started else [start]
        return encoder.request(inputs), first + tokens, {} if tokens else opening

    def _encode(self, prompt: Prompt, *, add_special_tokens: bool) -> list[int]:
        items: Any = () if prompt is None else prompt
        if isinstance(items, list) and len(items) == 1 and isinstance(items[0], list):
            items = items[0]  # A batch of one, as tokenizers give it.
        if isinstance(items, str):
            tokens = self._tokenizer().encode(items, add_special_tokens=add_special_tokens)
        elif not isinstance(items, Sequence) or isinstance(items, bytes):
            tokens = None
        elif all(map(is_integer, items)):
            tokens = [int(token) for token in items]
        else:
            tokens = self._template().encode(items) if _is_chat(items) else None
        if tokens is None:
            raise InputError(
                "the prompt must be a string, a list of token ids, or a list of messages such as "
                f'{{"role": "user", "content": "Hello"}}, not {prompt!r:.80}'
            )
        size = self._decoder.vocabulary or 2**31
        if strays := [token for token in tokens if not 0 <= token < size]:
            raise InputError(f"the prompt has the token id {strays[0]}, outside 0 to {size - 1}")
        return tokens

    @staticmethod
    def _not_empty(tokens: list[int]) -> list[int]:
        if not tokens:
            raise InputError("the prompt is empty")
        return tokens

    def _run_earlier_models(
        self, generation: Generation, encoding: Request | None
    ) -> dict[str, Array]:
        """Run the encoder and any decoder of prompts. Gives the first state of the other one."""
        earlier: dict[str, Array] = {}
        if self._encoder and encoding:
            earlier |= self._encoder.run(encoding, generation.watch)
        if first := self._first:
            inputs = first.inputs(generation.tokens, 0) | first.constants(earlier)
            executor = executor_of(first.session)
            earlier |= executor.run(executor.request(inputs, watch=generation.watch))
            generation.accept(earlier[first.logits], len(generation.tokens))
        generation.constants = self._decoder.constants(earlier)
        return self._decoder.first_state(earlier)


def encoder_inputs(generator: Generator) -> Sequence[TensorSpec]:
    """For this package's own use: what `inputs` may hold."""
    return generator._encoder.session.inputs if generator._encoder else ()


def _is_chat(prompt: object) -> bool:
    """Whether this is a list of messages, or a batch of one such list."""
    if not isinstance(prompt, Sequence) or isinstance(prompt, str) or not prompt:
        return False
    if len(prompt) == 1 and isinstance(prompt[0], list):
        return _is_chat(prompt[0])
    return all(isinstance(item, Mapping) for item in prompt)


def _load_all(
    models: Sequence[str], options: Mapping[str, Any], opened: contextlib.ExitStack
) -> Iterator[Session]:
    """Load each model as it is asked for, with one rising progress. The last is the decoder."""
    progress = options.get("progress")

    def report(progress: Callable[[float], object], done: int, share: float) -> None:
        # A warm start reports only its end, by which callers tell it from preparing.
        if share < 1 or done == len(models) - 1:
            progress((done + share) / len(models))

    for number, model in enumerate(models):
        own = {**options, "wait": True}  # Only preparing finds out how the state grows.
        if number < len(models) - 1:
            own |= {"shapes": None, "samples": None}
        if callable(progress):
            own["progress"] = functools.partial(report, progress, number)
        yield opened.enter_context(load(model, **own))
