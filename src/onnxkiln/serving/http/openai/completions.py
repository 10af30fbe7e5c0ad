"""/v1/chat/completions and /v1/completions, whole or as a stream of events."""

import hashlib
import itertools
import json
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.openai import requests
from onnxkiln.serving.http.openai.bodies import from_json
from onnxkiln.serving.http.openai.endpoint import Call, Operation
from onnxkiln.serving.http.openai.replies import Reply, event, json_reply
from onnxkiln.serving.http.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from onnxkiln.tasks.generation.answer import Answer
from onnxkiln.tasks.generation.generator import Generator
from onnxkiln.tasks.generation.text import Token

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for it. JSON has no infinity.


class _Form(Protocol):
    """How one of the two routes spells a choice."""

    prefix: str  # Of the id.
    objects: tuple[str, str]  # What the whole answer and an event are called.

    def whole(self, tokens: Sequence[Token], answer: Answer) -> Json: ...

    def deltas(self, answer: Answer) -> Iterator[Json]: ...


class _Chat:
    prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, request: ChatRequest, generator: Generator) -> None:
        self._request, self._generator = request, generator

    def whole(self, tokens: Sequence[Token], answer: Answer) -> Json:
        text, calls = "".join(token.text for token in tokens), self._calls(answer)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": calls}
        return {"message": message, "logprobs": self._logprobs(tokens)}

    def deltas(self, answer: Answer) -> Iterator[Json]:
        opening = {"role": "assistant"}
        for token in answer:
            if token.text or self._request.logprobs:
                delta = opening | {"content": token.text}
                yield {"delta": delta, "logprobs": self._logprobs([token]), "finish_reason": None}
                opening = {}
        calls = [call | {"index": index} for index, call in enumerate(self._calls(answer))]
        if calls or opening:
            rest: Json = {"tool_calls": calls} if calls else {"content": ""}
            yield {"delta": opening | rest, "logprobs": None, "finish_reason": None}
        yield {"delta": {}, "logprobs": None, "finish_reason": answer.finish_reason}

    def _calls(self, answer: Answer) -> list[Json]:
        return [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in answer.tool_calls[: None if self._request.parallel_tool_calls else 1]
        ]

    def _logprobs(self, tokens: Sequence[Token]) -> Json | None:
        def described(token: Token) -> Json:
            spelling = self._generator.token_bytes(token.id)
            return {"token": token.text, "logprob": _logprob(token), "bytes": list(spelling)}

        if not self._request.logprobs:
            return None
        content = [
            described(t) | {"top_logprobs": [*map(described, t.top_logprobs)]} for t in tokens
        ]
        return {"content": content, "refusal": None}


class _Text:
    prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, request: CompletionRequest) -> None:
        self._has_logprobs = request.logprobs is not None

    def whole(self, tokens: Sequence[Token], answer: Answer) -> Json:
        return self._piece(tokens, 0)

    def deltas(self, answer: Answer) -> Iterator[Json]:
        offset = 0
        for token in answer:
            if token.text or self._has_logprobs:
                yield self._piece([token], offset) | {"finish_reason": None}
            offset += len(token.text)
        yield {"text": "", "logprobs": None, "finish_reason": answer.finish_reason}

    def _piece(self, tokens: Sequence[Token], offset: int) -> Json:
        texts, logprobs = [token.text for token in tokens], None
        if self._has_logprobs:
            logprobs = {
                "tokens": texts,
                "token_logprobs": [*map(_logprob, tokens)],
                "top_logprobs": [_by_text([*token.top_logprobs, token]) for token in tokens],
                "text_offset": [*itertools.accumulate(map(len, texts), initial=offset)][:-1],
            }
        return {"text": "".join(texts), "logprobs": logprobs}


def _chat(request: ChatRequest, call: Call[Generator]) -> Reply:
    if request.top_logprobs and not request.logprobs:
        raise HTTPError('"top_logprobs" needs "logprobs" to be true', field="top_logprobs")
    messages = [message.for_template() for message in request.messages]
    answers = _answers(
        request,
        call,
        [messages],
        max_new_tokens=request.max_completion_tokens or request.max_tokens,
        logprobs=(request.top_logprobs or 0) if request.logprobs else None,
        schema=request.response_format.json_schema_or_none(),
        tools=request.tools or None,
        tool_choice=request.tool_choice,
        template_options=request.chat_template_kwargs,
    )
    return _reply(request, _Chat(request, call.task), answers)


def _complete(request: CompletionRequest, call: Call[Generator]) -> Reply:
    is_one = isinstance(request.prompt, str) or isinstance(request.prompt[0], int)
    prompts: Sequence[Any] = [request.prompt] if is_one else request.prompt
    if len(prompts) * request.n > requests.MOST_CHOICES:
        raise HTTPError(
            f'the prompts and "n" ask for {len(prompts) * request.n} choices, '
            f"over the limit of {requests.MOST_CHOICES}",
            field="prompt",
        )
    answers = _answers(
        request, call, prompts, max_new_tokens=request.max_tokens, logprobs=request.logprobs
    )
    return _reply(request, _Text(request), answers)


def _answers(
    request: GenerationRequest, call: Call[Generator], prompts: Sequence[Any], **options: Any
) -> list[Answer]:
    """`n` for each prompt. All are checked here, and then run one after another."""
    own, salt = call.task.sampling, _cache_salt(request, call)
    return [
        call.task.generate(
            prompt,
            temperature=own["temperature"] if request.temperature is None else request.temperature,
            top_k=request.top_k or own["top_k"],
            top_p=own["top_p"] if request.top_p is None else request.top_p or sys.float_info.min,
            seed=None if request.seed is None else (request.seed + number) % 2**64,
            stop=request.stop or None,  # For `generate`, an empty list would drop the end tokens.
            min_p=request.min_p,
            repetition_penalty=request.repetition_penalty,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=request.logit_bias,
            cancel=call.cancel,
            cache_salt=salt,
            **options,
        )
        for prompt in prompts
        for number in range(request.n)
    ]


def _cache_salt(request: GenerationRequest, call: Call[Generator]) -> str:
    """Requests share the prefix cache only if all that names their sender is the same."""
    named = request.user, request.safety_identifier, request.prompt_cache_key, request.cache_salt
    return hashlib.sha256(json.dumps([call.authorization, *named]).encode()).hexdigest()


def _reply(request: GenerationRequest, form: _Form, answers: Sequence[Answer]) -> Reply:
    head = {
        "id": f"{form.prefix}-{uuid.uuid4().hex}",
        "object": form.objects[request.stream],
        "created": int(time.time()),
        "model": request.model,
    }

    def events() -> Iterator[bytes]:
        has_usage = request.stream_options.include_usage
        each = head | ({"usage": None} if has_usage else {})
        for index, answer in enumerate(answers):
            for delta in form.deltas(answer):
                yield event(each | {"choices": [{"index": index, **delta}]})
        if has_usage:
            yield event(head | {"choices": [], "usage": _usage(answers, request.n)})
        yield b"data: [DONE]\n\n"

    if request.stream:
        return events()
    choices = [
        {"index": index, **form.whole(list(answer), answer), "finish_reason": answer.finish_reason}
        for index, answer in enumerate(answers)
    ]
    return json_reply(head | {"choices": choices, "usage": _usage(answers, request.n)})


def _usage(answers: Sequence[Answer], for_each_prompt: int) -> Json:
    """A prompt counts once, however many choices it has."""
    firsts = [answer.usage for answer in answers[::for_each_prompt]]
    prompt = sum(usage.prompt_tokens for usage in firsts)
    completion = sum(answer.usage.completion_tokens for answer in answers)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in firsts)},
    }


def _logprob(token: Token) -> float:
    return _IMPOSSIBLE if token.logprob is None else max(token.logprob, _IMPOSSIBLE)


def _by_text(tokens: Sequence[Token]) -> dict[str, float]:
    """Of tokens that are spelled alike, the likeliest."""
    found: dict[str, float] = {}
    for token in tokens:
        found.setdefault(token.text, _logprob(token))
    return found


CHAT = Operation(Generator, from_json(ChatRequest), _chat)
COMPLETE = Operation(Generator, from_json(CompletionRequest), _complete)
