"""The tokenizer in a model's folder, and its special tokens."""

import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.base.extras import library
from onnxkiln.base.notices import warn
from onnxkiln.tasks.folder import ModelFolder

# Inside an added token's text, this keeps it from being that token. Unicode reserves it for
# a program's internal use, so no text needs it.
ESCAPE = "\ufdd0"
# A text of this many characters is encoded as a batch, since only that releases the GIL.
_LONG_TEXT = 10_000


class Encoding(NamedTuple):
    ids: list[int]
    type_ids: list[int]  # Which text of a pair each token belongs to.


class Tokenizer:
    """With `truncate_to`, an encoding has at most that many tokens, its special ones included."""

    def __init__(self, folder: ModelFolder, truncate_to: int | None = None) -> None:
        if not folder.has("tokenizer.json"):
            raise ModelError(
                f"text needs a tokenizer, and {folder.label} has no tokenizer.json. "
                "Add the model's own, or use token ids."
            )
        self._folder = folder
        described = folder.json("tokenizer.json")
        self.config = folder.json("tokenizer_config.json")
        self._truncation = truncate_to and {
            "max_length": truncate_to,
            "strategy": "LongestFirst",
            "stride": 0,
            "direction": "Left" if self.config.get("truncation_side") == "left" else "Right",
        }
        self._tokenizer = self._built(described)
        added = described.get("added_tokens") or ()
        self.added_ids: dict[str, int] = {each["content"]: each["id"] for each in added}
        self.special_ids = {each["content"]: each["id"] for each in added if each.get("special")}
        self.named_tokens = _named_tokens(self.config, folder.json("special_tokens_map.json"))

    def _built(self, described: dict[str, Any]) -> Any:
        tokenizers = library("tokenizers")
        try:
            text = json.dumps(described | {"truncation": self._truncation, "padding": None})
            whole = tokenizers.Tokenizer.from_str(text)
            # transformers holds the library below version 1, which has nothing to compile.
            return whole.compile() if hasattr(whole, "compile") else whole
        except Exception as error:  # The library raises nothing narrower.
            raise ModelError(
                f"tokenizer.json of {self._folder.label} is not a tokenizer: {error}"
            ) from error

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return _encode(self._tokenizer, text, add_special_tokens)

    def encode_batch(self, texts: Sequence[str | tuple[str, str]]) -> list[Encoding]:
        """Encode texts or pairs of texts, without holding the GIL."""
        return [Encoding(each.ids, each.type_ids) for each in self._tokenizer.encode_batch(texts)]

    def escaping_encoder(self, tokens: Collection[str]) -> Callable[[str], list[int]]:
        """An encoder for which `ESCAPE` does nothing but break up one of these added tokens."""
        escaping = self._built(_dropping_escapes(self._folder.json("tokenizer.json"), tokens))
        # The library numbers an added token anew if the model has no such piece.
        usual = {escaping.token_to_id(each): n for each, n in self.added_ids.items()}
        return lambda text: [usual.get(n, n) for n in _encode(escaping, text, False)]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True))

    def end_tokens(self) -> tuple[int, ...]:
        """The id of the "eos_token", if the tokenizer's config names one."""
        text = self.named_tokens.get("eos_token")
        token = self._tokenizer.token_to_id(text) if isinstance(text, str) else None
        return () if token is None else (token,)


def if_any(folder: ModelFolder, make: Callable[[], Tokenizer]) -> Tokenizer | None:
    """Token ids need no tokenizer, nor its library. A damaged file is an error all the same."""
    try:
        return make() if folder.has("tokenizer.json") else None
    except KilnError as error:
        for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
            folder.json(name)
        warn(f"tokens will have no text: {error}")
        return None


def _encode(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeError as error:
        raise InputError(f"the prompt is not valid Unicode: {error}") from None
    if len(text) < _LONG_TEXT:
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
    return list(tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)


def _dropping_escapes(described: dict[str, Any], tokens: Collection[str]) -> dict[str, Any]:
    """The same tokenizer, except that it drops each `ESCAPE` once it has found these tokens."""
    drop = {"type": "Replace", "pattern": {"String": ESCAPE}, "content": ""}
    steps = [step for step in (drop, described.get("normalizer")) if step]
    for each in described["added_tokens"]:
        if each["content"] in tokens:
            each["normalized"] = False
    if isinstance(pieces := described["model"].get("vocab"), list):
        for piece in pieces:  # A Unigram model would find them among its own pieces.
            piece[0] = ESCAPE + piece[0] if piece[0] in tokens else piece[0]
    return described | {"normalizer": {"type": "Sequence", "normalizers": steps}}


def _named_tokens(config: dict[str, Any], older: dict[str, Any]) -> dict[str, str | list[str]]:
    """The special tokens by their roles, such as "eos_token", as transformers names them."""
    # A config that lists the added tokens is newer than special_tokens_map.json.
    merged = older | config if "added_tokens_decoder" in config else config | older
    if isinstance(extra := merged.get("extra_special_tokens"), dict):
        merged |= extra
    named: dict[str, str | list[str]] = {
        role: text
        for role, token in merged.items()
        if role.endswith("_token") and (text := _content(token))
    }
    if isinstance(others := merged.get("additional_special_tokens"), list) and others:
        named["additional_special_tokens"] = list(map(_content, others))
    return named


def _content(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
