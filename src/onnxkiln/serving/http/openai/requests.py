"""The fields of each request, with their limits.

A field that is not listed here is refused, since it might change the answer. `Ignored` marks those
that cannot, and a `Literal` the one value of a field that is served.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from onnxkiln.serving.http.errors import HTTPError

T = TypeVar("T")

MOST_JSON_BYTES = 8 << 20  # Parsing this much holds up the event loop for a part of a second.
MOST_CHARACTERS = 1_000_000  # In one text, or in all the messages of a chat.
MOST_TEXTS = 2048
MOST_CHOICES = 32
MOST_SCHEMA_BYTES = 256 << 10


def _within_schema_limit(schema: T) -> T:
    try:
        size = len(orjson.dumps(schema))
    except orjson.JSONEncodeError as error:
        raise ValueError(str(error)) from None
    if size > MOST_SCHEMA_BYTES:
        raise ValueError(f"it has {size:,} bytes, over the limit of {MOST_SCHEMA_BYTES:,}")
    return schema


Ignored = Any
Text = Annotated[str, Field(max_length=MOST_CHARACTERS)]
Several = Annotated[list[T], Field(min_length=1, max_length=MOST_TEXTS, fail_fast=True)]
Ids = Annotated[list[int], Field(min_length=1, max_length=MOST_CHARACTERS, fail_fast=True)]
Limited = Annotated[T, AfterValidator(_within_schema_limit)]
Stop = Annotated[str, Field(max_length=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=20)]


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """Null means that a field is left out."""
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Request(Fields):
    model: str
    user: str | None = None

    @classmethod
    def read(cls, given: Mapping[str, object], *, strict: bool = True) -> Self:
        """A form holds only strings, so it is not read strictly."""
        try:
            return cls.model_validate(given, strict=strict)
        except ValidationError as error:
            raise _refusal(error) from None


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Ignored = None


class GenerationRequest(Request):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: Annotated[list[Stop], Field(max_length=32, fail_fast=True)] | Stop = []
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: Annotated[
        dict[
            Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
        ],
        Field(max_length=MOST_TEXTS, fail_fast=True),
    ] = {}
    # OpenAI lacks these, but other servers take them.
    top_k: Annotated[int, Field(ge=1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    # These and `user` keep senders apart in the prefix cache.
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    cache_salt: str | None = None


class CompletionRequest(GenerationRequest):
    prompt: Several[Text] | Several[Ids] | Ids | Text
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: TopCount | None = None
    echo: Literal[False] = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TextPart(Fields):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: Ignored = None


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Several[TextPart] | str | None = None
    name: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    # Clients send the message of an answer back as they got it.
    annotations: Ignored = None
    parsed: Ignored = None

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(exclude_defaults=True, exclude={"annotations", "parsed"})
        return message | {"role": "system"} if self.role == "developer" else message


class NamedSchema(Fields):
    content: Limited[dict[str, Any]] = Field({}, alias="schema")
    name: Ignored = None
    description: Ignored = None
    strict: Ignored = None  # It is always enforced.


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('"json_schema" goes with the type "json_schema", and only with that')
        return self

    def json_schema_or_none(self) -> dict[str, Any] | None:
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class ChatRequest(GenerationRequest):
    messages: Annotated[list[Message], Field(min_length=1, max_length=10_000, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: TopCount | None = None
    response_format: ResponseFormat = ResponseFormat()
    tools: Limited[Annotated[list[dict[str, Any]], Field(max_length=128, fail_fast=True)]] = []
    tool_choice: Limited[dict[str, Any]] | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: Limited[dict[str, Any]] | None = None
    modalities: Several[Literal["text"]] = ["text"]
    metadata: Ignored = None
    prediction: Ignored = None  # It may only make the same answer come sooner.
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None

    @field_validator("messages")
    @classmethod
    def _within_limit(cls, messages: list[Message]) -> list[Message]:
        size = sum(len(message.model_dump_json(exclude_defaults=True)) for message in messages)
        if size > MOST_CHARACTERS:
            raise ValueError(
                f"they have {size:,} characters, over the limit of {MOST_CHARACTERS:,}"
            )
        return messages


class EmbeddingRequest(Request):
    input: (
        Several[Text] | Text
    )  # Not ids: clients that send those make them with OpenAI's tokenizer.
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    prompt_name: str | None = None

    @property
    def texts(self) -> list[str]:
        return [self.input] if isinstance(self.input, str) else self.input


class Document(Fields):
    text: Text


class RerankRequest(Request):
    query: Text
    documents: Several[Document | Text]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


class TranscriptionRequest(Request):
    file: bytes
    language: Annotated[str, Field(max_length=100)] | None = None
    prompt: Annotated[str, Field(max_length=10_000)] | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Annotated[float, Field(ge=0, le=0)] = 0
    timestamp_granularities: list[Literal["segment"]] = []
    stream: bool = False


def _refusal(error: ValidationError) -> HTTPError:
    """Name the field of the first error, and give the reason of its union's best fitting member."""
    found = error.errors(include_url=False, include_input=False)
    field = str(found[0]["loc"][0])
    best = max(
        (each for each in found if each["loc"][0] == field),
        key=lambda each: (
            each["type"] in ("literal_error", "too_long", "string_too_long"),
            len(each["loc"]),
        ),
    )
    # A place also has the names of the union's members, which mean nothing to a client.
    steps = (str(step) for step in best["loc"][1:])
    place = ".".join([field, *(step for step in steps if _is_key(step))])[:200]
    if best["type"] == "extra_forbidden":
        message = f'this server does not support "{place}"'
    elif best["type"] == "missing":
        message = f'"{place}" is missing'
    else:
        message = f'"{place}": {best["msg"].removeprefix("Value error, ")}'
    return HTTPError(message, field=field[:200])


def _is_key(step: str) -> bool:
    return step.isdecimal() or (step.isidentifier() and step.islower() and step != "str")
