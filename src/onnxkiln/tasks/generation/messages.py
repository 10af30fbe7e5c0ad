"""Brings chat messages, as OpenAI's API has them, into the form that a chat template takes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from onnxkiln.base.errors import InputError
from onnxkiln.tasks.generation.tools import ToolCall, instructions, written

Message = Mapping[str, Any]


def plain(message: Message, *, takes_parts: bool, takes_calls: bool) -> Message:
    """The flags say whether the template reads a list as content, and "tool_calls"."""
    calls = message.get("tool_calls") or ()
    if not isinstance(message.get("role"), str) or not ("content" in message or calls):
        raise InputError(f'a message needs a "role" and a "content", unlike {message!r:.80}')
    if not isinstance(calls, list | tuple):
        raise InputError(f'"tool_calls" must be a list, not {calls!r:.80}')
    calls, content = [*map(_call, calls)], message.get("content")
    if content is None:
        content = ""
    elif isinstance(content, list) and not takes_parts:
        content = _joined(content)
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    if calls and takes_calls:
        rest["tool_calls"] = calls
    elif calls:
        texts = [written(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        content = "\n".join(filter(None, [_joined(content), *texts]))
    return rest | {"content": content}


def with_instructions(messages: Sequence[Message], tools: Sequence[Message]) -> list[Message]:
    """Describe the tools in the system message, or in a new one."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instructions(tools)}, *messages]
    return [{**first, "content": f"{_joined(first['content'])}\n\n{instructions(tools)}"}, *rest]


def _joined(content: Any) -> str:
    if not isinstance(content, list):
        return str(content)
    for part in content:
        if not (isinstance(part, Mapping) and isinstance(part.get("text"), str)):
            raise InputError(f"the model takes only text, not the content {part!r:.80}")
    return "\n".join(part["text"] for part in content)


def _call(call: object) -> dict[str, Any]:
    """Templates take the arguments as a dict, where OpenAI's API has them as a string."""
    if isinstance(call, ToolCall):
        call = {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(call, Mapping) and isinstance(function, Mapping) and "name" in function):
        raise InputError(f'a tool call needs a "function" with a "name", unlike {call!r:.80}')
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError) as error:
        raise InputError(f"the arguments of a tool call are not JSON: {error}") from None
    return {"type": "function", **call, "function": {**function, "arguments": arguments}}
