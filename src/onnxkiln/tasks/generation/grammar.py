"""Constrained decoding: holds the text to a JSON Schema or to a tool call, with llguidance."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.extras import library
from onnxkiln.base.specs import Array
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.generation.tools import CLOSING, OPENING, PYTHON_TAG, Tools

# With free whitespace, a small model may write nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# What to add to the logits of eight tokens, for each byte of a mask.
_BIASES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


class Vocabulary:
    """The bytes of each token, as llguidance indexes them. Building it takes up to a second."""

    def __init__(self, folder: ModelFolder, end_token: int | None) -> None:
        self._added = folder.added_tokens()
        described = json.dumps(
            folder.json("tokenizer.json") | {"truncation": None, "padding": None}
        )
        try:
            self._tokens = library("llguidance").LLTokenizer(described, eos_token=end_token)
        except ValueError as error:
            raise ModelError(
                f"llguidance cannot use the tokenizer of {folder.label}: {error}"
            ) from None
        self.end_token: int = self._tokens.eos_token

    def bytes_of(self, token: int) -> bytes:
        is_known = 0 <= token < self._tokens.vocab_size
        return bytes(self._tokens.decode_bytes([token])) if is_known else b""

    def matcher(self, grammar: str) -> Any:
        guidance = library("llguidance")
        limits = guidance.LLParserLimits(verbose_errors=False)
        return guidance.LLMatcher(self._tokens, grammar, log_level=0, limits=limits)

    def special(self) -> dict[str, int]:
        """The tokens that no text of a grammar matches, and which it must name by their ids."""
        added = self._added.items()
        return {text: token for text, token in added if self._tokens.is_special_token(token)}


def needs_grammar(schema: object, tools: Tools | None) -> bool:
    is_strict = tools and (tools.required or any(f.get("strict") for f in tools.functions.values()))
    return schema is not None or bool(is_strict)


def grammar_of(vocabulary: Vocabulary, schema: object, tools: Tools | None, is_llama: bool) -> str:
    """In llguidance's dialect of Lark. `is_llama` chooses the form of a tool call."""
    answer = [] if schema is None else [f"answer: {_json_rule(schema, 'schema')}"]
    if tools is None:
        return "\n".join(["start: answer", *answer])
    special = vocabulary.special()

    def literal(text: str) -> str:
        return f"<[{special[text]}]>" if text in special else json.dumps(text, ensure_ascii=False)

    names, key = tools.required or [*tools.functions], "parameters" if is_llama else "arguments"
    starts = (f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{key}": ' for name in names)
    calls = " | ".join(f'{literal(start)} tool{n} "}}"' for n, start in enumerate(starts))
    rules = [f"object: {calls}", *answer, r"TEXT: /(.|\n)+/"]
    for number, name in enumerate(names):
        function = tools.functions[name]
        parameters = function.get("parameters") or _NO_PARAMETERS
        is_enforced = tools.required or function.get("strict")
        arguments = {"type": "object", **(parameters if is_enforced else {})}
        rules.append(f"tool{number}: {_json_rule(arguments, f'the tool {name!r}')}")
    if is_llama:
        rules.append(f"call: {literal(PYTHON_TAG)}? object")
    else:
        rules += [f"call: {literal(OPENING)} rest", f'rest: "\\n" object "\\n" {literal(CLOSING)}']
    if tools.required or answer:
        return "\n".join(["start: call" if tools.required else "start: call | answer", *rules])
    # Free text, which may hold other special tokens, such as <think>.
    tags = (OPENING, CLOSING, PYTHON_TAG)
    others = [str(token) for text, token in special.items() if text not in tags]
    rules.append(f"other: <[{','.join(others or [str(vocabulary.end_token)])}]>")
    if is_llama:
        start = r"start: call | (/[^{]/ | other) TEXT? (other TEXT?)*"
    elif OPENING in special:
        start = "start: TEXT? ((call | other) TEXT?)*"
    else:
        start = "start: (opened rest | TEXT? other)* TEXT?"
        rules.append(rf"opened[lazy]: /(.|\n)*{OPENING}/")
    return "\n".join([start, *rules])


def _json_rule(schema: object, what: str) -> str:
    if not isinstance(schema, Mapping):
        raise InputError(f"{what} must be a JSON Schema as a dict, not {schema!r:.80}")
    try:
        return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{what} is not JSON: {error}") from None


class Constraint:
    """A logits processor that leaves the tokens which the grammar allows.

    Unlike the others it has a state. It builds that again if a step is redone.
    """

    def __init__(
        self, vocabulary: Vocabulary, grammar: str, start: int, end_tokens: Collection[int]
    ) -> None:
        self._vocabulary, self._grammar, self._start = vocabulary, grammar, start
        self._end_tokens = [*end_tokens]
        self._matcher = vocabulary.matcher(grammar)
        self._seen: int | None = start  # None while the matcher is in use.
        self._require_no_error()

    def __call__(self, tokens: Sequence[int], logits: Array) -> None:
        if len(tokens) < self._start:
            return
        seen, self._seen = self._seen, None
        if seen is None or seen > len(tokens):
            self._matcher, seen = self._vocabulary.matcher(self._grammar), self._start
        self._matcher.consume_tokens(tokens[seen:])
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._require_no_error()
        biases = _BIASES.take(mask, axis=0).ravel()[: len(logits)]
        ends = [token for token in self._end_tokens if 0 <= token < len(biases)]
        biases[ends] = 0 if self._matcher.is_accepting() else -np.inf
        self._seen = len(tokens)
        logits[len(biases) :] = -np.inf
        logits[: len(biases)] += biases
        if logits.max() == -np.inf:  # Other rules ban all that it allows, and it outranks them.
            logits[: len(biases)] = biases

    def _require_no_error(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0].rpartition("JSON schema: ")[2]
            raise InputError(f"the schema cannot be enforced: {cause:.300}")
