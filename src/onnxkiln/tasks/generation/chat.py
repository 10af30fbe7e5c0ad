"""Chat templates: from messages to tokens. Only the template can write a special token."""

import contextlib
import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.tasks.extras import library
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.tokenizer import ESCAPE, Tokenizer

Messages = Sequence[Mapping[str, Any]]


class ChatTemplate:
    def __init__(self, folder: ModelFolder, tokenizer: Tokenizer) -> None:
        self._label, self._tokenizer = folder.label, tokenizer
        self._template = _compiled(_source(folder, tokenizer), folder.label)
        # A special token of one character cannot be broken in two, and one of spaces is only text.
        texts = [text for text in tokenizer.special_ids if len(text.strip()) > 1]
        self._special = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self._beginnings = {text[:end] for text in texts for end in range(1, len(text))}
        self._longest = max(map(len, texts), default=0)
        self.end_tokens = (*tokenizer.end_tokens(), *self._end_of_turn())

    def encode(self, messages: Messages) -> list[int]:
        for message in messages:
            if "role" not in message or not {"content", "tool_calls"} & message.keys():
                raise InputError(
                    f'a message needs a "role" and a "content", unlike {message!r:.80}'
                )
        text = self._render(messages, add_generation_prompt=True)
        if (escaped := self._escaped(messages)) != messages:
            safe = self._render(escaped, add_generation_prompt=True)
            if self._special.findall(safe) != self._special.findall(text):
                return self._tokenizer.encode_escaped(safe)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _render(self, messages: Messages, *, add_generation_prompt: bool) -> str:
        try:
            text: str = self._template.render(
                self._tokenizer.named_tokens,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=add_generation_prompt,
            )
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ModelError(f"the chat template of {self._label} failed: {error}") from error
        return text

    def _escaped(self, value: Any) -> Any:
        """A copy in which no string holds a special token, nor ends with the beginning of one."""
        if isinstance(value, Mapping):
            return {self._escaped(key): self._escaped(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(each) for each in value]
        if not isinstance(value, str):
            return value
        count = 1
        while count:  # Two special tokens may overlap.
            value, count = self._special.subn(lambda m: m[0][0] + ESCAPE + m[0][1:], value)
        body = value.rstrip()  # A template may trim a string and join it to the next.
        if any(body[-length:] in self._beginnings for length in range(1, self._longest)):
            return body + ESCAPE + value[len(body) :]
        return value

    def _end_of_turn(self) -> tuple[int, ...]:
        """The token with which the template closes an answer, such as Gemma's <end_of_turn>."""
        question, answer = "Is it so?", "It is so."
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        with contextlib.suppress(KilnError):
            after = self._render(messages, add_generation_prompt=False).partition(answer)[2]
            for token in self._tokenizer.encode(after.lstrip(), add_special_tokens=False)[:1]:
                if token in self._tokenizer.added_ids.values():
                    return (token,)
        return ()


def _source(folder: ModelFolder, tokenizer: Tokenizer) -> str:
    source = (
        folder.text("chat_template.jinja")
        or tokenizer.config.get("chat_template")
        or folder.json("chat_template.json").get("chat_template")
    )
    if isinstance(source, list):
        source = {e.get("name"): e.get("template") for e in source if isinstance(e, dict)}
    if isinstance(source, dict):
        source = source.get("default")
    if not isinstance(source, str):
        raise ModelError(f"{folder.label} has no chat template. Give the prompt as a string.")
    return source


def _compiled(source: str, label: str) -> Any:
    """A template comes with a download, so it runs in a sandbox."""
    jinja = library("jinja2")
    environment = library("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    # These tags only mark the assistant's turns for training.
    source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", source)
    try:
        return environment.from_string(source)
    except jinja.TemplateError as error:
        raise ModelError(f"the chat template of {label} is not valid: {error}") from None


def _to_json(value: object, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")
