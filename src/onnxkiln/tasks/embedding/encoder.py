"""Runs texts through an encoder: tokenized, truncated, and each at its own length.

Every text is a request to a Batcher, so texts from concurrent calls share batches, no padding is
computed, and a text's result does not depend on its neighbours.
"""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Self

import numpy as np

from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Watch
from onnxkiln.base.signature import describe_surrogate, listed
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.runtime.batching.batcher import Batcher
from onnxkiln.runtime.loading import load
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.purpose import Purpose
from onnxkiln.tasks.settings import integer
from onnxkiln.tasks.tokenizer import Encoding, Tokenizer

Text = str | tuple[str, str]
Answer = dict[str, Array]

_FED = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_PAST = "past_key_values"  # Of a decoder that embeds. It stays empty.
_TEXTS_TOKENIZED_AT_ONCE = 64
_MOST_TOKENS_IN_FLIGHT = 4096  # For each call. It bounds the memory, and still fills two batches.
_WATCH_SECONDS = 0.02
_NO_LIMIT = 10**9  # transformers writes 1e30 for a tokenizer that has no longest length.


class Encoded(NamedTuple):
    """The model's outputs for one text, with a batch axis of 1."""

    outputs: Answer
    length: int  # In tokens.


class TextEncoder:
    """What `Embedder` and `Reranker` share."""

    def __init__(
        self, folder: ModelFolder, purpose: Purpose, load_options: Mapping[str, Any]
    ) -> None:
        model, self._label = folder.model(purpose), folder.label
        self._closed = False
        self._lowers = folder.settings_in("sentence_bert_config.json").read(
            "do_lower_case", bool, False
        )
        with contextlib.ExitStack() as opened:
            self._session = opened.enter_context(load(model, **load_options))
            self._inputs = _fed_inputs(self._session.inputs, model)
            shape = self._inputs["input_ids"].shape
            self._fixed_length = shape[-1] if shape and isinstance(shape[-1], int) else None
            self._limit = min(filter(None, [_longest(folder), self._fixed_length]), default=None)
            self._tokenizer = Tokenizer(folder, truncate_to=self._limit)
            self._batcher = Batcher(self._session, max_wait=0)
            opened.callback(self._batcher.close, drain=False)
            self._inspect(folder)
            self._opened = opened.pop_all()

    def _inspect(self, folder: ModelFolder) -> None:
        """Choose among the session's outputs, or raise ModelError."""
        raise NotImplementedError

    @property
    def target(self) -> str:
        """What runs the model: "native", "ort" or "webgpu"."""
        return self._session.target

    @property
    def report(self) -> Report:
        """The rewrites made and declined, the check, and any fallback."""
        return self._session.report

    @property
    def context_limit(self) -> int | None:
        """The most tokens that the model reads of one text or pair. The rest is cut off."""
        return self._limit

    def close(self) -> None:
        """Let go of the model. Calls in progress raise Cancelled."""
        self._closed = True
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tokenized(self, texts: Iterable[Text]) -> Iterator[Encoding]:
        texts = iter(texts)
        while some := list(itertools.islice(texts, _TEXTS_TOKENIZED_AT_ONCE)):
            if self._lowers:
                some = [t.lower() if isinstance(t, str) else _lowered(t) for t in some]
            yield from self._tokenizer.encode_batch(some)

    def _encoded(self, texts: Iterable[Text], watch: Watch) -> Iterator[Encoded]:
        if self._closed:
            raise KilnError(f"{self._label} is closed")
        pending, in_flight = collections.deque[tuple[Future[Answer], int]](), 0

        def oldest() -> Encoded:
            watch(0.0)
            while not pending[0][0].done():
                wait([pending[0][0]], _WATCH_SECONDS)
                watch(0.0)
            future, length = pending.popleft()
            return Encoded(future.result(), length)

        try:
            for encoding in self._tokenized(texts):
                feed = self._feed(encoding)
                pending.append((self._batcher.submit(feed), len(encoding.ids)))
                in_flight += pending[-1][1] + 1
                while in_flight > _MOST_TOKENS_IN_FLIGHT:
                    in_flight -= pending[0][1] + 1
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for future, _ in pending:
                future.cancel()

    def _feed(self, encoding: Encoding) -> Answer:
        """A text with no tokens at all gets one, since few models take an empty sequence."""
        count = len(encoding.ids)
        rows = np.zeros((len(_FED), 1, self._fixed_length or count or 1), np.int64)
        rows[0, 0, :count], rows[1, 0, : count or 1] = encoding.ids, 1
        rows[2, 0, :count], rows[3, 0] = encoding.type_ids, np.arange(rows.shape[-1])
        return {
            name: rows[_FED.index(name)].astype(spec.dtype, copy=False)
            if name in _FED
            else _empty_past(spec)
            for name, spec in self._inputs.items()
        }


def checked_text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"{name} must be a string, not {text!r:.60}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{name} {describe_surrogate(error)}") from None
    return text


def checked_texts(texts: object, name: str) -> Iterator[str]:
    """One string counts as a list of one."""
    items = [texts] if isinstance(texts, str) else texts
    # A dict or a table would give its keys.
    is_keyed = isinstance(items, Mapping) or len(getattr(items, "shape", ())) > 1
    if not isinstance(items, Iterable) or isinstance(items, bytes) or is_keyed:
        raise InputError(f"{name} must be a list of strings, not {type(texts).__name__}")
    return (checked_text(text, f"{name}[{index}]") for index, text in enumerate(items))


def _lowered(pair: tuple[str, str]) -> tuple[str, str]:
    return pair[0].lower(), pair[1].lower()


def _fed_inputs(specs: Iterable[TensorSpec], label: str) -> dict[str, TensorSpec]:
    fed = {spec.name: spec for spec in specs if spec.name in _FED or not spec.optional}
    strange = [name for name in fed if name not in _FED and not name.startswith(_PAST)]
    if strange or "input_ids" not in fed:
        raise ModelError(
            f"{label} takes {listed(strange or fed)}, but a text gives only {listed(_FED)}. "
            "Run this model with onnxkiln.load."
        )
    return fed


def _empty_past(spec: TensorSpec) -> Array:
    sizes = [size if isinstance(size, int) else 0 for size in spec.shape or ()]
    return np.zeros([1, *sizes[1:]], spec.dtype)


def _longest(folder: ModelFolder) -> int | None:
    if own := folder.settings_in("sentence_bert_config.json").read("max_seq_length", integer, 0):
        return own
    limits = (
        folder.settings_in("tokenizer_config.json").read("model_max_length", float, 0),
        folder.settings.first_integer("max_position_embeddings", "n_positions") or 0,
    )
    return min((int(limit) for limit in limits if 0 < limit < _NO_LIMIT), default=None)
