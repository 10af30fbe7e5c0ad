"""`Reranker`: how well each document answers a query."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxkiln.base.errors import ModelError
from onnxkiln.base.runner import Event, start_watch
from onnxkiln.base.specs import Array
from onnxkiln.tasks.embedding.encoder import OnTokens, TextEncoder, checked_text, checked_texts
from onnxkiln.tasks.embedding.modules import activation
from onnxkiln.tasks.folder import FolderSource, ModelFolder
from onnxkiln.tasks.purpose import Purpose

# Where the releases of sentence-transformers store the activation, the newest first.
_ACTIVATION_KEYS = (
    "activation_fn",
    "sentence_transformers.activation_fn",
    "sbert_ce_default_activation_function",
)


class Reranker(TextEncoder):
    """Scores documents with a cross-encoder, as sentence-transformers does. Safe from many threads.

    Args:
        model: A folder, `owner/repo` on the hub, or one .onnx or .kiln file in either.
        load_options: The options of `load`.
    """

    def __init__(self, model: FolderSource, **load_options: Any) -> None:
        folder = ModelFolder.of(model, load_options)
        super().__init__(folder, Purpose.RERANK, load_options)

    def _inspect(self, folder: ModelFolder) -> None:
        probe = self._probe(("a", "b"))
        self._output = "logits" if "logits" in probe.outputs else next(iter(probe.outputs))
        shape = np.shape(probe.outputs[self._output])
        if len(shape) > 1 or (self._output != "logits" and math.prod(shape) > 2):
            raise ModelError(
                f'{folder.label} is not a cross-encoder: it gives "{self._output}" of shape '
                f"{shape} for a pair of texts, and no score. Use an Embedder for embeddings."
            )
        self._shape = shape if math.prod(shape) > 1 else ()
        settings = folder.settings_in("config_sentence_transformers.json", "config.json")
        stored = (settings.read(key, activation, None) for key in _ACTIVATION_KEYS)
        usual = activation("torch.nn.Identity" if self._shape else "torch.nn.Sigmoid")
        self._activation = next(filter(None, stored), usual)
        prompt = settings.read("prompts", dict, {}).get(
            settings.read("default_prompt_name", str, "")
        )
        self._prompt = str(prompt or "")

    def score(
        self,
        query: str,
        documents: Iterable[str],
        *,
        cancel: Event | None = None,
        timeout: float | None = None,
        on_tokens: OnTokens | None = None,
    ) -> Array:
        """Return a float32 score for each document, in their order. Higher is more relevant.

        A model with several labels gives a row for each document. The call raises Cancelled once
        `cancel` is set or `timeout` seconds have passed. `on_tokens` is called with the number of
        tokens that the model reads of each pair.
        """
        watch = start_watch("reranking", timeout, cancel, None)
        query = self._prompt + checked_text(query, "the query")
        pairs = ((query, document) for document in checked_texts(documents, "documents"))
        scores = self._encoded(pairs, watch, lambda each: each.outputs[self._output], on_tokens)
        logits = np.array([*scores], np.float32)
        return self._activation(logits.reshape(-1, *self._shape))
