"""Chat templates: from messages to tokens. Only the template can write a control token."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.base.extras import library
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.messages import Message, plain, with_instructions
from onnxkiln.tasks.generation.tools import OPENING, PYTHON_TAG
from onnxkiln.tasks.tokenizer import ESCAPE, Tokenizer

Messages = Sequence[Message]

_GREETING = {"messages": [{"role": "user", "content": "Hello"}]}
# These may hold the control tokens that are not special. Templates look for </think> in an answer.
_TRUSTED_ROLES = ("system", "developer", "assistant")


class ChatTemplate:
    def __init__(self, folder: ModelFolder, tokenizer: Tokenizer) -> None:
        self._label, self._tokenizer = folder.label, tokenizer
        usual, for_tools = _sources(folder, tokenizer)
        self._template = self._for_tools = _compiled(usual, folder.label)
        if for_tools != usual:
            self._for_tools = _compiled(for_tools, folder.label)
        self._takes_tools = bool(re.search(r"\btools\b", for_tools))
        self._takes_calls = "tool_calls" in for_tools
        is_llama = PYTHON_TAG in for_tools or "ipython" in for_tools
        self.calls_as_llama = is_llama and OPENING not in for_tools
        # Many tokenizers do not mark all that their template writes as special, such as Qwen's
        # <tool_response> and DeepSeek's token for the user's turn.
        written = (t for t in tokenizer.added_ids if t in usual + for_tools and not t[:1].isalnum())
        control = {*tokenizer.special_ids, *written}
        self._special, self._control = _Escaper(tokenizer.special_ids), _Escaper(control)
        self._escaping_encoder = functools.cache(lambda: tokenizer.escaping_encoder(control))
        self.end_tokens = (*tokenizer.end_tokens(), *self._end_of_turn())
        self._takes_parts = self._reads_parts()

    def encode(
        self,
        messages: Messages,
        tools: Messages | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """`options` are further variables of the template, such as Qwen's `enable_thinking`."""
        options = {} if options is None else options
        if not (isinstance(options, Mapping) and all(isinstance(key, str) for key in options)):
            raise InputError(f"template_options must be a dict by name, not {options!r:.80}")
        if taken := options.keys() & {"messages", "tools"}:
            raise InputError(f'template_options cannot set "{min(taken)}", which is an argument')
        traits = {"takes_parts": self._takes_parts, "takes_calls": self._takes_calls}
        messages = [plain(message, **traits) for message in messages]
        if tools and not self._takes_tools:
            messages, tools = with_instructions(messages, tools), None
        variables = {"messages": messages, "tools": tools, **options}
        text = self._render(variables)
        messages = [
            m if m["role"] in _TRUSTED_ROLES else {**m, "content": self._control(m["content"])}
            for m in messages
        ]
        if (escaped := self._special(variables | {"messages": messages})) != variables:
            safe = self._render(escaped)
            if self._control.pattern.findall(safe) != self._control.pattern.findall(text):
                return self._escaping_encoder()(safe)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _render(self, variables: Mapping[str, Any]) -> str:
        has_tools = variables.get("tools") or any("tool_calls" in m for m in variables["messages"])
        template = self._for_tools if has_tools else self._template
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            text: str = template.render({**self._tokenizer.named_tokens, **usual, **variables})
        except InputError:
            raise
        except Exception as error:  # A template is a program, and can fail in any way.
            if variables is not _GREETING and self._renders_a_greeting():
                raise InputError(
                    f"the chat template cannot take these messages: {error}"
                ) from error
            raise ModelError(f"the chat template of {self._label} failed: {error}") from error
        return text

    def _renders_a_greeting(self) -> bool:
        try:
            self._render(_GREETING)
        except KilnError:
            return False
        return True

    def _reads_parts(self) -> bool:
        """Whether a message's content may be a list. Other templates fail on one, or print it."""
        parts = [{"type": "text", "text": "Is it so?"}]
        with contextlib.suppress(KilnError):
            text = self._render({"messages": [{"role": "user", "content": parts}]})
            return "Is it so?" in text and not re.search(r"""['"]text['"]:""", text)
        return False

    def _end_of_turn(self) -> tuple[int, ...]:
        """The token with which the template closes an answer, such as Gemma's <end_of_turn>."""
        question, answer = "Is it so?", "It is so."
        messages = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        with contextlib.suppress(KilnError):
            after = self._render({"messages": messages, "add_generation_prompt": False})
            after = after.partition(answer)[2]
            for token in self._tokenizer.encode(after.lstrip(), add_special_tokens=False)[:1]:
                if token in self._tokenizer.added_ids.values():
                    return (token,)
        return ()


class _Escaper:
    """Breaks up these tokens with `ESCAPE` wherever a value spells them out."""

    def __init__(self, tokens: Collection[str]) -> None:
        # A token of one character cannot be broken in two, and one of spaces is only text.
        texts = [text for text in sorted(tokens) if len(text.strip()) > 1]
        self.pattern = re.compile("|".join(map(re.escape, texts)) or "(?!)")
        self._beginnings = {text[:end] for text in texts for end in range(1, len(text))}
        self._longest = max(map(len, texts), default=0)

    def __call__(self, value: Any) -> Any:
        """A copy in which no string holds one of the tokens, nor ends with the beginning of one."""
        if isinstance(value, Mapping):
            return {self(key): self(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self(each) for each in value]
        if not isinstance(value, str):
            return value
        count = 1
        while count:  # Two tokens may overlap.
            value, count = self.pattern.subn(lambda m: m[0][0] + ESCAPE + m[0][1:], value)
        body = value.rstrip()  # A template may trim a string and join it to the next.
        if any(body[-length:] in self._beginnings for length in range(1, self._longest)):
            return body + ESCAPE + value[len(body) :]
        return value


def _sources(folder: ModelFolder, tokenizer: Tokenizer) -> tuple[str, str]:
    """The usual template, and the one for chats with tools. Most models have one for both."""
    source = (
        folder.text("chat_template.jinja")
        or tokenizer.config.get("chat_template")
        or folder.json("chat_template.json").get("chat_template")
    )
    if isinstance(source, list):
        source = {e.get("name"): e.get("template") for e in source if isinstance(e, dict)}
    named = source if isinstance(source, dict) else {"default": source}
    source, for_tools = named.get("default"), named.get("tool_use")
    if not isinstance(source, str):
        raise ModelError(f"{folder.label} has no chat template. Give the prompt as a string.")
    return source, for_tools if isinstance(for_tools, str) else source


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
