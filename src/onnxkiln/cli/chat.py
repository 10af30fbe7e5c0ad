"""The chat of `onnxkiln generate`: a turn for each line of standard input."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from onnxkiln.base.errors import InputError

if TYPE_CHECKING:
    from onnxkiln.tasks.generation.answer import Answer

Messages = list[dict[str, str]]

# A terminal would obey these, and a model can be made to write any of them.
_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(generate: Callable[[Messages], "Answer"], system: str | None, longest: float) -> None:
    """`longest` is the most tokens of a prompt that leave enough room for an answer."""
    opening = [] if system is None else [{"role": "system", "content": system}]
    turns: Messages = []
    for line in _lines():
        asked = [*turns, {"role": "user", "content": line}]
        try:
            answer = _reply(generate, opening, asked, longest)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            print(f"error: {error}", file=sys.stderr)
            continue
        if len(asked) <= len(turns):
            print("(The context is full, so the oldest turns are forgotten.)", file=sys.stderr)
        turns = [*asked, {"role": "assistant", "content": print_answer(answer, in_chat=True)}]


def print_answer(answer: "Answer", *, in_chat: bool = False) -> str:
    """Print the text as it comes. In a chat on a terminal, Ctrl-C ends only this answer."""
    pieces, is_shown = [], sys.stdout.isatty()
    try:
        for token in answer:
            pieces.append(text := token.text)
            print(_CONTROL_CHARACTERS.sub("", text) if is_shown else text, end="", flush=True)
    except KeyboardInterrupt:
        if not (in_chat and sys.stdin.isatty()):
            raise
        answer.close()
    print(flush=True)
    if answer.finish_reason == "length" and sys.stderr.isatty():
        print("(The text was cut off by --max-new-tokens or the context.)", file=sys.stderr)
    return "".join(pieces)


def _lines() -> Iterator[str]:
    lines = _typed_lines() if sys.stdin.isatty() else sys.stdin
    try:
        yield from filter(None, (line.removeprefix("\ufeff").strip() for line in lines))
    except UnicodeError as error:
        raise InputError(f"standard input is not valid text: {error}") from None


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # It gives `input` editing and a history.

        if "GNU" in (readline.__doc__ or ""):  # Several pasted lines are then one message.
            readline.parse_and_bind("set enable-bracketed-paste on")
    print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            if not sys.stdout.isatty():  # `input` would write its prompt into the transcript.
                print("> ", end="", file=sys.stderr, flush=True)
            line = input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:  # It may have been meant for an answer that had just ended.
            print("\n(Ctrl-D ends the chat.)", file=sys.stderr)
        except UnicodeError as error:
            print(f"error: that is not valid text: {error}", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield line


def _reply(
    generate: Callable[[Messages], "Answer"], opening: Messages, turns: Messages, longest: float
) -> "Answer":
    """Drops the oldest of `turns` until the chat leaves room for an answer."""
    while len(turns) > 1:
        with contextlib.suppress(InputError):
            if (answer := generate(opening + turns)).usage.prompt_tokens <= longest:
                return answer
        del turns[:2]
    return generate(opening + turns)
