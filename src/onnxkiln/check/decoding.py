"""Samples for a language model: a prompt, and then steps whose past is the model's own.

Random keys and values are nothing like real ones, whose few large channels are what a lower
precision gets wrong.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.base.state import usual_pairs
from onnxkiln.check.compare import Measure, Rule, is_float, is_informative
from onnxkiln.check.reference import Sample, Tensors
from onnxkiln.check.uses import use_of
from onnxkiln.graph.analysis.appends import find_appends
from onnxkiln.graph.signature import input_specs, output_specs

PROMPT_LENGTH = 24
STEPS = 3

# An output as wide as a smaller table is taken for logits only if its name says so.
_LEAST_VOCABULARY = 2000


@dataclass(frozen=True)
class LanguageModel:
    """A model that takes tokens and gives a score for each word of their vocabulary."""

    tokens: TensorSpec
    vocabulary: int
    logits: str
    state: dict[str, TensorSpec]  # The input that each output feeds.
    caches: dict[str, int]  # The state that grows, by input, and along which axis.
    masks: tuple[str, ...]
    positions: tuple[str, ...]

    @property
    def rules(self) -> dict[str, Rule]:
        """How to compare its outputs at a lower precision, which shifts single values a lot."""
        state = dict.fromkeys(self.state, Rule(measure=Measure.ROOT_MEAN_SQUARE))
        return state | {self.logits: Rule(measure=Measure.DIVERGENCE)}


def find_language_model(model: ir.Model, sample: Sample) -> LanguageModel | None:
    specs = {spec.name: spec for spec in input_specs(model) if spec.name in sample.inputs}
    values = {str(value.name): value for value in model.graph.inputs}
    uses = {name: use_of(values[name]) for name, s in specs.items() if s.dtype.kind in "biu"}
    for name, use in uses.items():
        logits = _logits_among(sample.outputs, use.table_size or 0)
        if logits is not None and sample.inputs[name].ndim == 2:
            appends = [found.append for found in find_appends(model)]
            pairs = usual_pairs([*specs.values()], output_specs(model), appends)
            others = [other for other in specs if other != name and "encoder" not in other]
            return LanguageModel(
                specs[name],
                use.table_size or 0,
                logits,
                {output: specs[fed] for output, fed in pairs.items() if fed in specs},
                {append.input: append.axis for append in appends},
                tuple(x for x in others if "mask" in x.lower() or (x in uses and uses[x].is_mask)),
                tuple(x for x in others if x in uses and "position" in x.lower()),
            )
    return None


def _logits_among(outputs: Mapping[str, Any], vocabulary: int) -> str | None:
    for name, y in outputs.items():
        is_wide = isinstance(y, np.ndarray) and is_float(y) and y.shape[-1:] == (vocabulary,)
        if is_wide and (vocabulary >= _LEAST_VOCABULARY or "logit" in name.lower()):
            return name
    return None


def decoding_steps(
    model: LanguageModel, first: Sample, answer: Callable[[Tensors], Sample]
) -> list[Sample]:
    """Each step feeds the likeliest tokens. Empty if the model does not take such steps.

    Inputs that are no part of decoding, such as an encoder's output, are those of `first`.
    """
    batch, length = first.inputs[model.tokens.name].shape
    if not isinstance((model.tokens.shape or (None, None))[1], int):
        length = PROMPT_LENGTH
    tokens = np.random.default_rng(0).integers(0, model.vocabulary, (batch, length))
    inputs = dict(first.inputs)
    for name in (spec.name for spec in model.state.values()):
        inputs[name] = _first_state(inputs[name], model.caches.get(name))
    steps: list[Sample] = []
    past = 0
    for _ in range(1 + STEPS if model.state else 0):
        try:
            steps.append(answer(_step(model, inputs, tokens, past)))
        except InputError:
            return []
        outputs = steps[-1].outputs
        if not is_informative(outputs[model.logits]):
            return []
        # A merged decoder gives the encoder's keys and values once, and empty ones after that.
        inputs |= {s.name: outputs[name] for name, s in model.state.items() if outputs[name].size}
        past += tokens.shape[1]
        tokens = outputs[model.logits].reshape(batch, -1, model.vocabulary)[:, -1:].argmax(-1)
    return steps


def _first_state(example: Array, growing: int | None) -> Array:
    return np.zeros_like(example) if growing is None else example.take([], growing)


def _step(model: LanguageModel, inputs: Tensors, tokens: Array, past: int) -> Tensors:
    batch, length = tokens.shape
    places = np.arange(past, past + length)
    values: dict[str, Array] = {model.tokens.name: tokens}
    for name, x in inputs.items():
        if name in model.masks and x.ndim == 2:
            values[name] = np.ones((batch, past + length))
        elif name in model.positions:
            values[name] = np.broadcast_to(places, (*x.shape[:-1], length))
        elif x.dtype.kind == "b" and x.size == 1:  # Whether there is a past.
            values[name] = np.full(x.shape, past > 0)
    return inputs | {name: x.astype(inputs[name].dtype, order="C") for name, x in values.items()}
