"""Text in and out: the model's tokenizer and chat template, and tokens as whole characters."""

import datetime
import functools
import importlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.generation.folder import ExportFolder

_BROKEN = "\ufffd"  # What the bytes of an unfinished character decode to.
_LONGEST_CONTEXT = 8


class Token(NamedTuple):
    """`text` is what this token completes. It is empty in the middle of a character."""

    id: int
    text: str


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise KilnError(f'text needs {name}: pip install "onnxkiln[generate]"') from error


class Tokenizer:
    def __init__(self, folder: ExportFolder) -> None:
        path = folder.file("tokenizer.json")
        if path is None:
            raise ModelError(
                f"text needs a tokenizer, and {folder.label} has no tokenizer.json. "
                "Add the model's own, or use token ids."
            )
        library = _library("tokenizers")
        described = folder.json("tokenizer.json") | {"truncation": None, "padding": None}
        try:
            whole = library.Tokenizer.from_str(json.dumps(described))
            # transformers holds the library below version 1, which has nothing to compile.
            self._tokenizer = whole.compile() if hasattr(whole, "compile") else whole
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(f"{path} is not a tokenizer: {error}") from error
        added = described.get("added_tokens") or ()
        self.special_ids = {each["content"]: each["id"] for each in added if each.get("special")}
        self._folder = folder
        self._config = folder.json("special_tokens_map.json") | folder.json("tokenizer_config.json")
        named = {key: _content(value) for key, value in self._config.items()}
        self._special = {k: text for k, text in named.items() if k.endswith("_token") and text}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InputError(f"the prompt is not valid Unicode: {error}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def special_id(self, role: str) -> int | None:
        """The id of the "eos_token" or the like."""
        text = self._special.get(role)
        return None if text is None else self._tokenizer.token_to_id(text)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        for message in messages:
            if "role" not in message or not {"content", "tool_calls"} & message.keys():
                raise InputError(
                    f'a message needs a "role" and a "content", unlike {message!r:.80}'
                )
        template = self._template
        try:
            text = template.render(messages=messages, add_generation_prompt=True, **self._special)
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ModelError(
                f"the chat template of {self._folder.label} failed: {error}"
            ) from error
        return self.encode(text, add_special_tokens=False)

    @functools.cached_property
    def _template(self) -> Any:
        """A template comes with a download, so it runs in a sandbox."""
        folder = self._folder
        source = (
            folder.text("chat_template.jinja")
            or self._config.get("chat_template")
            or folder.json("chat_template.json").get("chat_template")
        )
        if isinstance(source, list):
            named = {each.get("name"): each for each in source if isinstance(each, dict)}
            source = named.get("default", {}).get("template")
        if not isinstance(source, str):
            raise ModelError(f"{folder.label} has no chat template. Give the prompt as a string.")
        jinja = _library("jinja2")
        environment = _library("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
        # These tags only mark the assistant's turns for training.
        source = re.sub(r"(\{%-?\s*(?:end)?)generation(?=\s*-?%\})", r"\1with", source)
        try:
            return environment.from_string(source)
        except jinja.TemplateError as error:
            raise ModelError(f"the chat template of {folder.label} is not valid: {error}") from None


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _refuse(reason: str) -> NoReturn:
    raise InputError(f"the chat template refuses these messages: {reason}")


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


def until(tokens: Iterable[Token], stops: Sequence[str]) -> Iterator[Token]:
    """End before the first stop string. Tokens wait for as long as they could be its start."""
    waiting: list[Token] = []
    for token in tokens:
        waiting.append(token)
        text = "".join(each.text for each in waiting)
        if starts := [text.index(stop) for stop in stops if stop in text]:
            left = min(starts)
            for each in waiting:
                if left > 0:
                    yield each._replace(text=each.text[:left])
                left -= len(each.text)
            return
        open_ends = (n for n in range(len(text)) if any(s.startswith(text[n:]) for s in stops))
        settled = next(open_ends, len(text))
        while waiting and (settled := settled - len(waiting[0].text)) >= 0:
            yield waiting.pop(0)
    yield from waiting
