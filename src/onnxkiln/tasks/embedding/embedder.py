"""`Embedder`: from texts to vectors."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.options import checked_count
from onnxkiln.base.runner import Event, start_watch
from onnxkiln.base.signature import listed
from onnxkiln.base.specs import Array
from onnxkiln.tasks.embedding.encoder import Encoded, OnTokens, TextEncoder, checked_texts
from onnxkiln.tasks.embedding.modules import normalized, read_modules
from onnxkiln.tasks.folder import FolderSource, ModelFolder
from onnxkiln.tasks.purpose import Purpose

_OF_TOKENS = ("last_hidden_state", "token_embeddings")
_OF_TEXT = "sentence_embedding"  # optimum can export the pooling as a part of the graph.


class PoolingUnknown(ModelError):
    """Neither the folder nor the user says how to pool."""


class Embedder(TextEncoder):
    """Turns texts into vectors, as sentence-transformers does. Safe from many threads.

    Args:
        model: A folder, `owner/repo` on the hub, or one .onnx or .kiln file in either.
        pooling: "mean", "cls", "last" or "max". By default, what the folder says.
        load_options: The options of `load`.
    """

    def __init__(
        self, model: FolderSource, pooling: str | None = None, **load_options: Any
    ) -> None:
        folder = ModelFolder.of(model, load_options)
        modules = read_modules(folder, pooling)
        self._pooling, self._steps = modules.pooling, modules.steps
        settings = folder.settings_in("config_sentence_transformers.json")
        prompts = settings.read("prompts", dict, {})
        self._prompts = {name: str(prompt or "") for name, prompt in prompts.items()}
        self._default_prompt = settings.read("default_prompt_name", str, None)
        super().__init__(folder, Purpose.EMBED, load_options)

    def _inspect(self, folder: ModelFolder) -> None:
        probe = self._probe("a")
        ranks = {name: np.ndim(output) for name, output in probe.outputs.items()}
        named = [name for name in _OF_TOKENS if name in ranks]
        of_tokens = named or [n for n, rank in ranks.items() if rank == 2 and n != "logits"]
        if self._pooling and of_tokens:
            self._output = of_tokens[0]
        elif _OF_TEXT in ranks or ([*ranks.values()] == [1] and "logits" not in ranks):
            self._output = _OF_TEXT if _OF_TEXT in ranks else next(iter(ranks))
            self._pooling, self._steps = None, ()
        elif of_tokens:
            raise PoolingUnknown(
                f"{folder.label} does not say how to turn its tokens' vectors into one. Pass "
                'pooling="mean", "cls" or "last" (--pooling), as its model card says.'
            )
        else:
            raise ModelError(
                f"{folder.label} gives no embeddings, only {listed(ranks)}. "
                "Export it for feature extraction."
            )
        try:
            vector = self._vector(probe, 0)
        except ValueError as error:
            raise ModelError(
                f"the layers of {folder.label} do not fit its model: {error}"
            ) from None
        self._dimensions = len(vector)
        self._is_normalized = abs(np.linalg.norm(vector) - 1) < 1e-3

    @property
    def dimensions(self) -> int:
        """The length of a whole embedding."""
        return self._dimensions

    def embed(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        *,
        cancel: Event | None = None,
        timeout: float | None = None,
        on_tokens: OnTokens | None = None,
    ) -> Array:
        """Return a float32 array with a row for each text, or one vector for one string.

        Args:
            texts: The texts. Each is cut off after `context_limit` tokens.
            prompt_name: One of the model's prompts, such as "query", to put before each text.
            dimensions: Keep only this many of the first values. Unit vectors stay unit vectors.
            cancel: An Event. Once it is set, the call raises Cancelled.
            timeout: Seconds after which the call raises Cancelled.
            on_tokens: Called with the number of tokens that the model reads of each text.
        """
        vectors = self.embed_each(
            texts, prompt_name, dimensions, cancel=cancel, timeout=timeout, on_tokens=on_tokens
        )
        rows = np.fromiter(vectors, np.dtype((np.float32, (dimensions or self._dimensions,))))
        return rows[0] if isinstance(texts, str) else rows

    def embed_each(
        self,
        texts: str | Iterable[str],
        prompt_name: str | None = None,
        dimensions: int | None = None,
        *,
        cancel: Event | None = None,
        timeout: float | None = None,
        on_tokens: OnTokens | None = None,
    ) -> Iterator[Array]:
        """Yield the rows of `embed` in order. `texts` may be a stream of any length."""
        if dimensions is not None and checked_count("dimensions", dimensions) > self._dimensions:
            raise InputError(f"dimensions is {dimensions}, but the model has {self._dimensions}")
        prompt, watch = self._prompt(prompt_name), start_watch("embedding", timeout, cancel, None)
        prompted = (prompt + text for text in checked_texts(texts, "texts"))
        prompt_length = self._prompt_length(prompt)
        vectors = self._encoded(
            prompted, watch, lambda each: self._vector(each, prompt_length), on_tokens
        )
        if dimensions in (None, self._dimensions):
            return vectors
        shortened = (vector[:dimensions] for vector in vectors)
        return map(normalized, shortened) if self._is_normalized else shortened

    def _prompt(self, name: str | None) -> str:
        name = self._default_prompt if name is None else name
        if name is None:
            return ""
        # sentence-transformers knows these two for every model.
        prompts = {"query": "", "document": ""} | self._prompts
        if not isinstance(name, str) or name not in prompts:
            raise InputError(f"{self._label} has no prompt {name!r:.60}, only {listed(prompts)}")
        return prompts[name]

    def _prompt_length(self, prompt: str) -> int:
        """In tokens, with those that open a text and without one that closes it."""
        ids = next(self._tokenized([prompt])).ids if prompt else []
        return len(ids) - bool(ids and ids[-1] in self._tokenizer.special_ids.values())

    def _vector(self, encoded: Encoded, prompt_length: int) -> Array:
        vector: Array = encoded.outputs[self._output]
        if self._pooling:
            vector = self._pooling(vector[: encoded.length], prompt_length)
        for step in self._steps:
            vector = step(vector)
        return vector.astype(np.float32)  # A copy, which does not keep its stack's outputs alive.
