"""Tool calls: the tools that a call offers, and the calls in the model's text.

Two forms are read. Hermes and Qwen write `<tool_call>{"name": ..., "arguments": ...}</tool_call>`
anywhere in an answer. Llama 3 answers with nothing but `{"name": ..., "parameters": ...}`.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxkiln.base.errors import InputError
from onnxkiln.base.signature import listed
from onnxkiln.tasks.generation.text import Token

OPENING, CLOSING, PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"

_LLAMA_OPENINGS = (PYTHON_TAG, '{"name"', '{"type"')  # Without their spaces.
_BEFORE_A_CALL = re.compile(rf"\s*{OPENING}\s*")
_AFTER_A_CALL = re.compile(rf"\s*(?:{CLOSING}\s*|$)")
_BETWEEN_LLAMA_CALLS = re.compile(rf"(?:[\s;,]|{re.escape(PYTHON_TAG)})*")


@dataclass(frozen=True)
class ToolCall:
    id: str  # For the "tool_call_id" of the message that answers it.
    name: str
    arguments: dict[str, Any]


class Tools(NamedTuple):
    functions: Mapping[str, Mapping[str, Any]]  # By name, as OpenAI's API describes a function.
    required: Sequence[str]  # The answer must call one of these, if there are any.

    @property
    def described(self) -> list[dict[str, Any]]:
        """As chat templates take them."""
        return [{"type": "function", "function": each} for each in self.functions.values()]


def tools_of(tools: object, choice: object) -> Tools | None:
    """Check `tools` and `tool_choice`. None if the model is to call nothing."""
    if tools is not None and (isinstance(tools, str) or not isinstance(tools, Sequence)):
        raise InputError(f"tools must be a list, not {tools!r:.80}")
    functions: dict[str, Mapping[str, Any]] = {}
    for function in map(_function, tools or ()):
        if functions.setdefault(function["name"], function) is not function:
            raise InputError(f'two tools are named "{function["name"]}"')
    if choice in (None, "auto", "none"):
        return Tools(functions, ()) if functions and choice != "none" else None
    if not functions:
        raise InputError(f"tool_choice is {choice!r:.80}, but there are no tools")
    if choice == "required":
        return Tools(functions, [*functions])
    named = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = named.get("name") if isinstance(named, Mapping) else named
    if not isinstance(name, str) or name not in functions:
        raise InputError(
            f'tool_choice must be "auto", "none", "required" or one of the tools, '
            f"{listed(functions)}, not {choice!r:.80}"
        )
    return Tools(functions, [name])


def _function(tool: object) -> Mapping[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not (
        isinstance(function, Mapping)
        and isinstance(function.get("name"), str)
        and function["name"]
        and isinstance(function.get("parameters") or {}, Mapping)
    ):
        raise InputError(
            'a tool must be like {"type": "function", "function": {"name": ..., "parameters": '
            f"a JSON Schema}}}}, not {tool!r:.80}"
        )
    return function


def instructions(tools: Sequence[Mapping[str, Any]]) -> str:
    """A system message about the tools, for a chat template that has no place for them."""
    described = "\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools)
    return (
        f"You can call these functions:\n<tools>\n{described}\n</tools>\n"
        f"To call one, answer in this form:\n{written('the name', {'an argument': 'its value'})}"
    )


def written(name: str, arguments: object) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False, default=str)
    return f"{OPENING}\n{call}\n{CLOSING}"


def without_calls(
    tokens: Iterable[Token], tools: Tools, spell: Callable[[Token], str], calls: list[ToolCall]
) -> Iterator[Token]:
    """Move the calls from the tokens' text to `calls`. What does not parse as one stays text.

    Tokens wait for as long as they may belong to a call. `spell` gives special tokens a text too.
    """
    held: list[Token] = []
    text, is_at_start = "", True
    for token in tokens:
        held.append(token)
        text += spell(token)
        if not _may_hold_a_call(text, is_at_start):
            yield from held
            held, text, is_at_start = [], "", False
    found = (is_at_start and _llama_calls(text, tools)) or _tagged_calls(text, tools)
    calls += [call for call, _ in found]
    start = 0
    for token in held:
        kept = (c for at, c in enumerate(token.text, start) if all(at not in s for _, s in found))
        yield token._replace(text="".join(kept))
        start += len(spell(token))


def _may_hold_a_call(text: str, is_at_start: bool) -> bool:
    if OPENING in text or text.endswith(tuple(OPENING[:n] for n in range(1, len(OPENING)))):
        return True
    begun = "".join(text.split()) if is_at_start else "."
    return any(each.startswith(begun) or begun.startswith(each) for each in _LLAMA_OPENINGS)


def _tagged_calls(text: str, tools: Tools) -> list[tuple[ToolCall, range]]:
    found, at = [], 0
    while opening := _BEFORE_A_CALL.search(text, at):
        call, at = _call_at(text, opening.end(), tools)
        if call and (closing := _AFTER_A_CALL.match(text, at)):
            found.append((call, range(opening.start(), at := closing.end())))
    return found


def _llama_calls(text: str, tools: Tools) -> list[tuple[ToolCall, range]]:
    """The calls that make up the whole text, or none."""
    found, at = [], 0
    while (gap := _BETWEEN_LLAMA_CALLS.match(text, at)) and gap.end() < len(text):
        call, at = _call_at(text, gap.end(), tools)
        if call is None:
            return []
        found.append((call, range(len(text))))
    return found


def _call_at(text: str, start: int, tools: Tools) -> tuple[ToolCall | None, int]:
    """The call of an offered tool that starts here, if there is one, and where it ends."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, start)
        name, arguments = value["name"], value.get("arguments", value.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        json.dumps(arguments, allow_nan=False)  # Python reads NaN, which is not JSON.
        is_call = name in tools.functions and isinstance(arguments, dict)
    except (ValueError, LookupError, TypeError, RecursionError):
        return None, start
    return ToolCall(f"call_{os.urandom(12).hex()}", name, arguments) if is_call else None, end
