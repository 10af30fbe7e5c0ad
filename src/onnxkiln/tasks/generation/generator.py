"""`Generator`: from an export folder and a prompt to tokens."""

import contextlib
import copy
import functools
import os
from collections import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from onnxkiln.base.decoder import CHUNK
from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.notices import warn
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Event, Request, Watch, start_watch
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.base.system import total_memory
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.scheduling.scheduler import Budget
from onnxkiln.tasks.folder import FolderSource, ModelFolder
from onnxkiln.tasks.generation.answer import Answer
from onnxkiln.tasks.generation.decoder import Decoder, Encoded, Encoder
from onnxkiln.tasks.generation.grammar import Constraint, Vocabulary, grammar_of, needs_grammar
from onnxkiln.tasks.generation.processors import LogitsProcessor
from onnxkiln.tasks.generation.prompts import Prompt, Prompts
from onnxkiln.tasks.generation.rules import Call, Rules, checked_penalties
from onnxkiln.tasks.generation.sampling import Sampler
from onnxkiln.tasks.generation.sequence import Generation
from onnxkiln.tasks.generation.speculation import Draft
from onnxkiln.tasks.generation.steps import Steps
from onnxkiln.tasks.generation.text import Stops, stops_of
from onnxkiln.tasks.generation.tools import Tools, tools_of
from onnxkiln.tasks.settings import Settings, integers, is_integer
from onnxkiln.tasks.tokenizer import Tokenizer

Stop = int | str | Iterable[int | str] | None

_CONTEXT_LIMITS = ("context_length", "max_target_positions", "max_position_embeddings")
_DECODER_ONLY_LIMITS = ("n_positions", "n_ctx", "max_seq_len", "max_sequence_length")
_ASSUMED_MEMORY = 8 << 30  # On a system that does not tell its own.
_MOST_LOGPROBS = 1000
_OF_ONE_MODEL = ("shapes", "samples", "tolerance", "progress")  # A draft does not get these.


class Generator:
    """Generates tokens with an exported decoder. Calls from several threads run as one batch.

    Args:
        model: An export folder, `hf://owner/repo[/folder]`, or one .onnx or .kiln file in either.
        speculate: Guess the next tokens, and verify them in one step. It changes no token.
        draft: A smaller model with the same tokenizer, which makes such guesses too.
        prefix_cache: The most bytes of recent calls' states to keep for later prompts that begin
            alike. 0 keeps none, and None is an eighth of the machine's memory.
        max_memory: The most bytes of the running calls' states. None is half of the machine's.
        max_queue: The most calls that wait for that memory. Others raise QueueFull.
        load_options: The options of `load`. `shapes` and `samples` go to the decoder alone.
    """

    def __init__(
        self,
        model: FolderSource,
        speculate: bool = True,
        draft: str | os.PathLike[str] | None = None,
        *,
        prefix_cache: int | None = None,
        max_memory: int | None = None,
        max_queue: int = 1024,
        **load_options: Any,
    ) -> None:
        memory = total_memory() or _ASSUMED_MEMORY
        prefix_cache = _count("prefix_cache", memory // 8 if prefix_cache is None else prefix_cache)
        self._max_memory = _count("max_memory", memory // 2 if max_memory is None else max_memory)
        budget = Budget(CHUNK, memory=self._max_memory, waiting=_count("max_queue", max_queue))
        if not isinstance(speculate, bool | np.bool_):
            raise InputError(f"speculate must be True or False, not {speculate!r:.80}")
        self._folder = folder = ModelFolder.of(model, load_options)
        models = folder.models()
        limits = _CONTEXT_LIMITS if models.encoder else _CONTEXT_LIMITS + _DECODER_ONLY_LIMITS
        self._limit = folder.settings.first_integer(*limits)
        self._end_tokens = folder.settings.read("eos_token_id", integers, ())
        self._rules = Rules(folder.generation_settings)
        self._more_processors: Sequence[LogitsProcessor] = ()
        self._prompts = Prompts(folder, bool(models.encoder), self._rules.forced_ids)
        self._vocabulary = functools.cache(lambda end_token: Vocabulary(folder, end_token))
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
            if earlier:  # Its state depends on more than its tokens.
                prefix_cache, speculate = 0, False
            guesses = (
                None if draft is None else self._open_draft(draft, speculate, load_options, opened)
            )
            self._steps = Steps(self._decoder, budget, prefix_cache, speculate, guesses)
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
        tokenizer = self._prompts.tokenizer_if_any()
        return tokenizer.end_tokens() if tokenizer else ()

    @property
    def sampling(self) -> dict[str, Any]:
        """The model's own `temperature`, `top_k` and `top_p`, which `temperature=None` takes."""
        rules = self._rules
        return {"temperature": rules.temperature, "top_k": rules.top_k, "top_p": rules.top_p}

    def token_bytes(self, token: int) -> bytes:
        """The bytes that a token stands for, which may be only a part of a character."""
        self._prompts.tokenizer()  # It has the clearer error if there is none.
        return self._vocabulary(min(self.end_tokens, default=None)).bytes_of(_count("token", token))

    def generate(
        self,
        prompt: Prompt,
        max_new_tokens: int | None = 256,
        temperature: float | None = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        stop: Stop = None,
        inputs: Mapping[str, Any] | Encoded | None = None,
        cancel: Event | None = None,
        timeout: float | None = None,
        *,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        presence_penalty: float | None = None,
        frequency_penalty: float | None = None,
        logit_bias: Mapping[int, float] | Mapping[str, float] | None = None,
        logprobs: int | None = None,
        schema: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        template_options: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> Answer:
        """Return an iterator of the new tokens, each with its `id` and the `text` that it adds.

        Once it has ended, it has a `finish_reason`, `tool_calls` and `usage`. For `min_p` and the
        penalties, None means the model's own setting.

        Args:
            prompt: Token ids, a string, or chat messages. An encoder of text takes it, unless
                `inputs` are given. Then it is the start of the decoder's text, and may be None.
            max_new_tokens: The most tokens to yield. With None, the context limit ends the text.
            temperature: 0 always takes the likeliest token. None samples as `sampling` says.
            top_k: Sample among this many of the likeliest tokens.
            top_p: Sample among the fewest tokens that have this much probability.
            seed: The same seed gives the same tokens.
            stop: Token ids or strings, which end the text and are not part of it. They add
                to the model's end tokens. With () nothing ends the text but its length.
            inputs: The encoder's inputs, such as Whisper's "input_features".
            cancel: An Event. Once it is set, the iterator raises Cancelled.
            timeout: Seconds from this call, after which the iterator raises Cancelled.
            min_p: Sample among the tokens that have this share of the likeliest one's probability.
            repetition_penalty: Divides the logits of the tokens in the text, as in transformers.
            presence_penalty: Is taken from the logits of the tokens in the answer so far.
            frequency_penalty: Likewise, for each time that a token occurs there.
            logit_bias: Numbers to add to logits, by token id.
            logprobs: Give each token its `logprob`, and this many `top_logprobs`.
            schema: A JSON Schema that the text is held to.
            tools: Functions that the model may call, as OpenAI's API describes them.
            tool_choice: "auto", "none", "required", or the tool to call.
            template_options: Further variables for the chat template.
            cache_salt: Only calls with an equal one share the prefix cache. Give each user one.
        """
        if self._closed:
            raise KilnError("the generator is closed")
        if not isinstance(cache_salt, str | None):
            raise InputError(f"cache_salt must be a string, not {type(cache_salt).__name__}")
        prompts, rules, words = self._prompts, self._rules, self._decoder.vocabulary or 2**31
        most = None if max_new_tokens is None else _count("max_new_tokens", max_new_tokens)
        if temperature is None:
            temperature = rules.temperature
            top_k, top_p = (
                (rules.top_k if top_k is None else top_k),
                (rules.top_p if top_p is None else top_p),
            )
        sampler = Sampler(temperature, top_k, top_p, seed, rules.min_p if min_p is None else min_p)
        penalties = checked_penalties(
            repetition_penalty, presence_penalty, frequency_penalty, logit_bias, words
        )
        offered = tools_of(tools, tool_choice)
        tokens, opening, encoding, is_chat = prompts.begin(
            prompt, self._encoder, inputs, offered, template_options
        )
        source = np.ravel(encoding.inputs.get("input_ids", ())).tolist() if encoding else ()
        given = [*tokens, *(source if inputs is None else ())]
        if strays := [token for token in given if not 0 <= token < words]:
            raise InputError(f"the prompt has the token id {strays[0]}, outside 0 to {words - 1}")
        ends = {*self.end_tokens, *(prompts.template().end_tokens if is_chat else ())}
        stops, longest = stops_of(stop, ends, rules.stop_strings), self._longest(len(tokens), most)
        call = Call(len(tokens), longest, ends, source, opening, penalties)
        processors = [*rules.processors(call), *self._more_processors]
        if needs_grammar(schema, offered):
            constraint, stops = self._constrain(schema, offered, call, stops)
            processors.append(constraint)
        if stop is None and not stops.ids:
            warn(
                f"{self._folder.label} names no end token in a config.json or a tokenizer, so "
                "the text will only end at max_new_tokens. Pass stop= to name one.",
                once_for=self._folder.label,
            )
        tokenizer = prompts.tokenizer() if stops.texts else prompts.tokenizer_if_any()
        is_watched = timeout is not None or cancel is not None
        watch = start_watch("generating", timeout, cancel, None) if is_watched else None
        generation = Generation(
            list(tokens), longest, processors, sampler, stops.ids, watch, _top_count(logprobs)
        )
        generation.cache_salt = cache_salt
        self._steps.require_room()
        return Answer(generation, self._run(generation, encoding), tokenizer, stops, offered)

    def close(self) -> None:
        """Let go of the models. Iterators that have not ended raise at their next step."""
        self._closed = True
        self._opened.close()
        self._steps.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_draft(
        self,
        model: str | os.PathLike[str],
        speculate: bool,
        load_options: Mapping[str, Any],
        opened: contextlib.ExitStack,
    ) -> Draft | None:
        if not (speculate and self._decoder.can_speculate):
            warn(f"the draft is not used, since {self._folder.label} does not speculate here")
            return None
        folder = ModelFolder.of(model, load_options)
        if not _have_the_same_tokens(folder, self._folder):
            raise InputError(
                f"the draft {folder.label} has another tokenizer than {self._folder.label}"
            )
        own = {name: x for name, x in load_options.items() if name not in _OF_ONE_MODEL}
        draft = opened.enter_context(Generator(folder, speculate=False, **own))
        if draft._encoder or draft._first or not draft._decoder.spec.takes_chunks:
            raise InputError(f"the draft {folder.label} must be one decoder that takes a past")
        # How a draft rounds changes no token, so it may resume anywhere.
        draft._decoder.spec = draft._decoder.spec._replace(is_cut_invariant=True)
        return draft._steps.continuation

    def _longest(self, prompt_length: int, max_new_tokens: int | None) -> int:
        """The most tokens that the text may have, with its prompt."""
        longest = self._decoder.positions_within(self._max_memory)
        room = f"max_memory, whose {self._max_memory:,} bytes hold {longest:,}"
        if self._limit is not None and self._limit <= longest:
            longest, room = self._limit, f"the model's context of {self._limit:,}"
        if prompt_length >= longest:
            raise InputError(
                f"the prompt has {prompt_length:,} tokens, which leaves no room in {room}"
            )
        return longest if max_new_tokens is None else min(longest, prompt_length + max_new_tokens)

    def _constrain(
        self, schema: object, tools: Tools | None, call: Call, stops: Stops
    ) -> tuple[Constraint, Stops]:
        """A complete text must end, so the end tokens count whatever `stop` says."""
        self._prompts.tokenizer()  # It has the clearer error if there is none.
        vocabulary = self._vocabulary(min(self.end_tokens, default=None))
        is_llama = tools is not None and self._prompts.template().calls_as_llama
        grammar = grammar_of(vocabulary, schema, tools, is_llama)
        ends = {*call.end_tokens, vocabulary.end_token}
        return Constraint(vocabulary, grammar, call.start, ends), stops._replace(
            ids=stops.ids | ends
        )

    def _run(
        self, generation: Generation, encoding: Request | Encoded | None
    ) -> abc.Generator[int, None, None]:
        if generation.longest > generation.prompt_length:
            yield from self._steps.tokens(
                generation, self._run_earlier_models(generation, encoding)
            )

    def _run_earlier_models(
        self, generation: Generation, encoding: Request | Encoded | None
    ) -> dict[str, Array]:
        """Run the encoder and any decoder of prompts. Returns the decoder's first state."""
        earlier: dict[str, Array] = {}
        if self._encoder and isinstance(encoding, Request):
            encoding = self._encoder.run(encoding, generation.watch)
        if isinstance(encoding, Encoded):
            earlier |= encoding.outputs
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


def tokenizer_of(generator: Generator) -> Tokenizer:
    """For this package's own use."""
    return generator._prompts.tokenizer()


def encode(generator: Generator, inputs: Mapping[str, Any], watch: Watch | None = None) -> Encoded:
    """For this package's own use: run the encoder once, for several calls to take as `inputs`."""
    if generator._encoder is None:
        raise InputError(f"{generator._folder.label} has no encoder")
    return generator._encoder.run(generator._encoder.request(inputs), watch)


def generate_with(
    generator: Generator,
    processors: Sequence[LogitsProcessor],
    *arguments: Any,
    rules: bool = True,
    **keywords: Any,
) -> Answer:
    """For this package's own use: `generate` with processors after the model's rules, or alone."""
    other = copy.copy(generator)
    other._more_processors = processors
    if not rules:
        other._rules = Rules(Settings(generator._folder.label, ()))
    return other.generate(*arguments, **keywords)


def _count(name: str, value: object) -> int:
    if not is_integer(value) or value < 0:
        raise InputError(f"{name} must be a whole number, 0 or more, not {value!r:.80}")
    return int(value)


def _top_count(logprobs: object) -> int | None:
    if logprobs is None or isinstance(logprobs, bool):
        return 0 if logprobs else None
    if (count := _count("logprobs", logprobs)) > _MOST_LOGPROBS:
        raise InputError(f"logprobs must be at most {_MOST_LOGPROBS:,}, not {count:,}")
    return count


def _have_the_same_tokens(a: ModelFolder, b: ModelFolder) -> bool:
    """A folder without a tokenizer is taken at its word."""
    words = [folder.json("tokenizer.json").get("model", {}).get("vocab") for folder in (a, b)]
    return None in words or words[0] == words[1]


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
