"""The chat of `onnxkiln generate`: a turn for each line of standard input."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from onnxkiln.base.errors import InputError

if TYPE_CHECKING:
    from onnxkiln.tasks.generation.answer import Answer

Messages = list[dict[str, str]]


def chat(generate: Callable[[Messages], "Answer"], system: str | None) -> None:
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns: Messages = []
    for line in _lines():
        asked = [*turns, {"role": "user", "content": line}]
        try:
            answer = _reply(generate, opening, asked)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)
            continue
        turns = [*asked, {"role": "assistant", "content": print_answer(answer, in_chat=True)}]


def print_answer(answer: "Answer", *, in_chat: bool = False) -> str:
    """Print the text as it comes. In a chat on a terminal, Ctrl-C ends only this answer."""
    pieces = []
    try:
        for token in answer:
            pieces.append(token.text)
            print(token.text, end="", flush=True)
    except KeyboardInterrupt:
        if not (in_chat and sys.stdin.isatty()):
            raise
        answer.close()
    print()
    if answer.finish_reason == "length" and sys.stderr.isatty():
        print("(The text was cut off by --max-new-tokens or the context.)", file=sys.stderr)
    return "".join(pieces)


def _lines() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` editing and a history)
        print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if is_typed else "").removeprefix("\ufeff").strip():
                yield line


def _reply(
    generate: Callable[[Messages], "Answer"], opening: Messages, turns: Messages
) -> "Answer":
    """Drops the oldest of `turns` until the chat leaves room for an answer."""
    while True:
        try:
            return generate(opening + turns)
        except InputError:
            if len(turns) == 1:
                raise
            del turns[:2]
