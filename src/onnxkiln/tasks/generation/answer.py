"""What `generate` returns: the tokens as they come, and then how the text ended."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Literal, NamedTuple, Self

from onnxkiln.tasks.generation.sequence import Generation
from onnxkiln.tasks.generation.text import Stops, Token, speller, text_after, with_text
from onnxkiln.tasks.generation.tools import ToolCall, Tools, without_calls
from onnxkiln.tasks.tokenizer import Tokenizer

FinishReason = Literal["stop", "length", "tool_calls"]


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # Those of the prompt that did not have to be read again.
    completion_tokens: int  # Those that have been yielded.


class Answer:
    """An iterator of tokens. Nothing runs until the first is asked for."""

    def __init__(
        self,
        generation: Generation,
        ids: Generator[int, None, None],
        tokenizer: Tokenizer | None,
        stops: Stops,
        tools: Tools | None,
    ) -> None:
        self._generation, self._count = generation, 0
        self._finish_reason: FinishReason | None = None
        self._tool_calls: list[ToolCall] = []
        # It must not refer to this object, so that dropping the answer ends the call at once.
        self._tokens = _tokens(generation, ids, tokenizer, stops, tools, self._tool_calls)

    @property
    def finish_reason(self) -> FinishReason | None:
        """Why the text ended. It is None until then, and after an error or `close`."""
        return self._finish_reason

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that the model made. They are there once the text has ended."""
        return self._tool_calls

    @property
    def usage(self) -> Usage:
        return Usage(self._generation.prompt_length, self._generation.cached_tokens, self._count)

    def close(self) -> None:
        """End the call early. From another thread than the one that iterates, use `cancel`."""
        self._tokens.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        try:
            token = next(self._tokens)
        except StopIteration as end:
            self._finish_reason = self._finish_reason or end.value
            raise StopIteration from None
        self._count += 1
        return token


def _tokens(
    generation: Generation,
    ids: Generator[int, None, None],
    tokenizer: Tokenizer | None,
    stops: Stops,
    tools: Tools | None,
    calls: list[ToolCall],
) -> Generator[Token, None, FinishReason]:
    is_cut_off = False

    def uncut() -> Iterator[Token]:
        nonlocal is_cut_off
        prompt = generation.tokens[: generation.prompt_length]
        tokens = with_text(ids, tokenizer, prompt) if tokenizer else (Token(n, "") for n in ids)
        for position, token in enumerate(tokens, len(prompt)):
            yield _with_logprobs(token, generation, position, tokenizer)
        is_cut_off = generation.tokens[-1] not in stops.ids or generation.longest == len(prompt)

    special_ids = tokenizer.special_ids if tokenizer else {}
    with contextlib.closing(ids):
        tokens = stops.cut(uncut(), special_ids)
        yield from without_calls(tokens, tools, speller(special_ids), calls) if tools else tokens
    return "length" if is_cut_off else "tool_calls" if calls else "stop"


def _with_logprobs(
    token: Token, generation: Generation, position: int, tokenizer: Tokenizer | None
) -> Token:
    if (found := generation.logprobs.pop(position, None)) is None:
        return token
    before = generation.tokens[position - 1]
    top = tuple(
        Token(other, text_after(before, other, tokenizer) if tokenizer else "", logprob)
        for other, logprob in found.top
    )
    return token._replace(logprob=found.chosen, top_logprobs=top)
