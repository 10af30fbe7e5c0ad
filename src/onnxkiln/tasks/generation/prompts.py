"""From a call's prompt to the decoder's first tokens, and to the request for any encoder."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.runner import Request
from onnxkiln.base.signature import listed
from onnxkiln.base.specs import Array
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.chat import ChatTemplate
from onnxkiln.tasks.generation.decoder import Encoded, Encoder
from onnxkiln.tasks.generation.rules import Opening
from onnxkiln.tasks.generation.tools import Tools
from onnxkiln.tasks.generation.whisper import Whisper, is_whisper
from onnxkiln.tasks.settings import is_integer
from onnxkiln.tasks.tokenizer import Tokenizer, if_any

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]] | Array | None


class Beginning(NamedTuple):
    tokens: list[int]  # The decoder's first.
    opening: Opening  # Those that must follow them.
    encoding: Request | Encoded | None  # What the encoder is to run, or what it gave.
    is_chat: bool


class Prompts:
    """The tokenizer and the template are loaded at first use, since token ids need neither."""

    def __init__(self, folder: ModelFolder, has_encoder: bool, forced_ids: Opening) -> None:
        self._folder, self._forced_ids = folder, forced_ids
        self._whisper = Whisper(folder) if has_encoder and is_whisper(folder) else None
        # Not cached_property, which in Python 3.11 has a lock that a forked child may find held.
        self.tokenizer = tokenizer = functools.cache(lambda: Tokenizer(folder))
        self.tokenizer_if_any = functools.cache(lambda: if_any(folder, tokenizer))
        self.template = functools.cache(lambda: ChatTemplate(folder, tokenizer()))

    def begin(
        self,
        prompt: Prompt,
        encoder: Encoder | None,
        inputs: Mapping[str, Any] | Encoded | None,
        tools: Tools | None,
        template_options: Mapping[str, Any] | None,
    ) -> Beginning:
        items: Any = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
        if isinstance(items, list) and len(items) == 1 and isinstance(items[0], list):
            items = items[0]  # A batch of one, as tokenizers give it.
        if is_chat := _is_chat(items):
            tokens = self.template().encode(items, tools and tools.described, template_options)
        elif tools or template_options:
            raise InputError("tools and template_options need a prompt that is a list of messages")
        else:
            tokens = self._encode(items, add_special_tokens=inputs is None)
        if inputs is None and not tokens and (encoder is None or encoder.takes_tokens):
            raise InputError("the prompt is empty")
        if encoder is None:
            if inputs is not None:
                raise InputError(f"inputs are for an encoder, and {self._folder.label} has none")
            return Beginning(tokens, {}, None, is_chat)
        if inputs is None:
            if not encoder.takes_tokens:
                names = listed([spec.name for spec in encoder.session.inputs])
                raise InputError(f"the encoder takes {names}: pass that in inputs=")
            tokens, inputs = [], {"input_ids": [tokens]}
        encoding = inputs if isinstance(inputs, Encoded) else encoder.request(inputs)
        return Beginning(*self._after_an_encoder(tokens), encoding, is_chat)

    def _after_an_encoder(self, tokens: list[int]) -> tuple[list[int], Opening]:
        if self._whisper:
            start, opening = self._whisper.start, self._whisper.opening
            is_started = start in tokens  # The text of an earlier recording may come before it.
        else:
            start = self._folder.settings.first_integer("decoder_start_token_id", "bos_token_id")
            opening, is_started = self._forced_ids, tokens[:1] == [start]
        if start is None and not tokens:
            raise ModelError(
                f"{self._folder.label} names no decoder_start_token_id in a config.json. "
                "Pass the encoder's inputs in inputs=, and the first token as the prompt."
            )
        first = [] if start is None or is_started else [start]
        return first + tokens, {} if tokens else opening

    def _encode(self, prompt: object, *, add_special_tokens: bool) -> list[int]:
        items = () if prompt is None else prompt
        if isinstance(items, str):
            return self.tokenizer().encode(items, add_special_tokens=add_special_tokens)
        if (
            isinstance(items, Sequence)
            and not isinstance(items, bytes)
            and all(map(is_integer, items))
        ):
            return [int(token) for token in items]
        raise InputError(
            "the prompt must be a string, a list of token ids, or a list of messages such as "
            f'{{"role": "user", "content": "Hello"}}, not {prompt!r:.80}'
        )


def _is_chat(prompt: object) -> bool:
    if not isinstance(prompt, Sequence) or isinstance(prompt, str) or not prompt:
        return False
    return all(isinstance(item, Mapping) for item in prompt)
