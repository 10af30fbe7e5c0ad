"""Runs texts through an encoder: tokenized, truncated, and each at its own length.

Texts of equal length are stacked into one request to a Batcher. So no padding is computed, and
concurrent calls share batches. Where rows could affect each other, each text is a request.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from onnxkiln.base.errors import InputError, KilnError, ModelError
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Watch
from onnxkiln.base.signature import describe_surrogate, listed
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.base.state import StateLayout
from onnxkiln.runtime.batching.batcher import Batcher
from onnxkiln.runtime.batching.rows import row_dependence
from onnxkiln.runtime.loading import load
from onnxkiln.runtime.session import executor_of
from onnxkiln.tasks.folder import ModelFolder
from onnxkiln.tasks.purpose import Purpose
from onnxkiln.tasks.settings import integer
from onnxkiln.tasks.tokenizer import Encoding, Tokenizer

T = TypeVar("T")

Text = str | tuple[str, str]
Answer = dict[str, Array]
OnTokens = Callable[[int], object]

_FED = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_PAST = "past_key_values"  # Of a decoder that embeds. It stays empty.
_TEXTS_TOKENIZED_AT_ONCE = 64
_TOKENS_IN_A_WINDOW = 1 << 15  # A call reads this far ahead, to find texts of equal length.
_TOKENS_IN_A_STACK = 512  # A matrix product is no faster for each row beyond this.
_MOST_TOKENS_IN_FLIGHT = 4096  # For each call. It bounds the memory.
_WATCH_SECONDS = 0.02
_NO_LIMIT = 10**9  # transformers writes 1e30 for a tokenizer that has no longest length.


class Encoded(NamedTuple):
    """The model's outputs for one text, without their batch axis."""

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
            self._has_independent_rows = row_dependence(self._session, None) is None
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

    def _encoded(
        self,
        texts: Iterable[Text],
        watch: Watch,
        finish: Callable[[Encoded], T],
        on_tokens: OnTokens | None = None,
    ) -> Iterator[T]:
        """What `finish` makes of each text's outputs, in the order of the texts."""
        if self._closed:
            raise KilnError(f"{self._label} is closed")
        window, tokens = list[Encoding](), 0
        for encoding in self._tokenized(texts):
            watch(0.0)
            if on_tokens:
                on_tokens(len(encoding.ids))
            window.append(encoding)
            tokens += len(encoding.ids) + 1
            if tokens >= _TOKENS_IN_A_WINDOW:
                yield from self._run(window, watch, finish)
                window, tokens = [], 0
        yield from self._run(window, watch, finish)

    def _run(self, window: list[Encoding], watch: Watch, finish: Callable[[Encoded], T]) -> list[T]:
        results: dict[int, T] = {}
        pending, in_flight = collections.deque[tuple[Future[Answer], list[int]]](), 0

        def finish_oldest() -> None:
            future, members = pending[0]
            watch(0.0)
            while not wait([future], _WATCH_SECONDS).done:
                watch(0.0)
            for row, member in enumerate(members):
                outputs = {name: x[row] for name, x in future.result().items() if np.ndim(x)}
                results[member] = finish(Encoded(outputs, len(window[member].ids)))
            pending.popleft()

        def size(members: list[int]) -> int:
            return len(members) * (self._fixed_length or len(window[members[0]].ids) + 1)

        try:
            for members in self._stacks(window):
                feed = self._feed([window[member] for member in members])
                pending.append((self._batcher.submit(feed), members))
                in_flight += size(members)
                while in_flight > _MOST_TOKENS_IN_FLIGHT and len(pending) > 1:
                    in_flight -= size(pending[0][1])
                    finish_oldest()
            while pending:
                finish_oldest()
        finally:
            for future, _ in pending:
                future.cancel()
        return [results[member] for member in range(len(window))]

    def _stacks(self, window: list[Encoding]) -> Iterator[list[int]]:
        """The texts that share each request. Those of one length need no padding to be stacked."""
        by_length = collections.defaultdict(list)
        for member, encoding in enumerate(window):
            by_length[len(encoding.ids)].append(member)
        for length, members in by_length.items():
            rows = _TOKENS_IN_A_STACK // (self._fixed_length or length or 1)
            step = max(rows, 1) if self._has_independent_rows else 1
            yield from (members[start : start + step] for start in range(0, len(members), step))

    def _feed(self, stack: list[Encoding]) -> Answer:
        """A text with no tokens at all gets one, since few models take an empty sequence."""
        count = len(stack[0].ids)
        fed = np.zeros((len(_FED), len(stack), self._fixed_length or count or 1), np.int64)
        ids, mask, type_ids, positions = fed
        ids[:, :count] = [each.ids for each in stack]
        type_ids[:, :count] = [each.type_ids for each in stack]
        mask[:, : count or 1], positions[:] = 1, np.arange(fed.shape[-1])
        return {
            name: fed[_FED.index(name)].astype(spec.dtype, copy=False)
            if name in _FED
            else _empty_past(spec, executor_of(self._session).interface.state, len(stack))
            for name, spec in self._inputs.items()
        }

    def _probe(self, text: Text) -> Encoded:
        """A first run shows the ranks and widths of the outputs, which many exports leave open."""
        [encoded] = self._encoded([text], lambda _: None, lambda each: each)
        return encoded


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


def _empty_past(spec: TensorSpec, layout: StateLayout, rows: int) -> Array:
    """A free axis is empty, unless the graph shows its size, as it does for the head size."""
    derived = layout.sizes.get(spec.name) or itertools.repeat(None)
    axes = zip(spec.shape or (), derived, strict=False)
    sizes = [size if isinstance(size, int) else known or 0 for size, known in axes]
    return np.zeros([rows, *sizes[1:]], spec.dtype)


def _longest(folder: ModelFolder) -> int | None:
    if own := folder.settings_in("sentence_bert_config.json").read("max_seq_length", integer, 0):
        return own
    limits = (
        folder.settings_in("tokenizer_config.json").read("model_max_length", float, 0),
        folder.settings.first_integer("max_position_embeddings", "n_positions") or 0,
    )
    return min((int(limit) for limit in limits if 0 < limit < _NO_LIMIT), default=None)
