"""Samples for a decoder: a prompt, and then steps whose past is the model's own.

Random keys and values are nothing like real ones, whose few large channels are what a lower
precision gets wrong. The same runs show whether the decoder may take a prompt in chunks.
"""

import contextlib
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from onnxkiln.base.decoder import DecoderSpec, step_input
from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array
from onnxkiln.base.state import first_state
from onnxkiln.check.compare import Measure, Rule, is_informative
from onnxkiln.check.reference import Sample, Tensors, is_large_and_quantized
from onnxkiln.graph.analysis.appends import state_layout
from onnxkiln.graph.analysis.decoder import describe_decoder
from onnxkiln.graph.signature import input_specs, output_specs

PROMPT_LENGTH = 24
# A large model pays for each token. This many still reach the kernels of a prompt.
SHORT_PROMPT_LENGTH = 12
STEPS = 3
# The shorter the past, the more a wrong mask changes the chunk that follows it.
CHUNK_PAST, CHUNK_LENGTH = 3, 9

# A step at a length limit is left out if its past would be larger than this.
_MOST_PAST_BYTES = 1 << 27
# A token whose logit is this far below the best is never chosen.
_WIDEST_GAP = 100


class Decoding:
    """Runs a decoder on the reference.

    Inputs that are no part of decoding, such as an encoder's output, are those of `first`.
    """

    def __init__(
        self,
        model: ir.Model,
        decoder: DecoderSpec,
        first: Sample,
        answer: Callable[[Tensors], Sample],
    ) -> None:
        self._decoder, self._first, self._answer = decoder, first, answer
        self._prompt = SHORT_PROMPT_LENGTH if is_large_and_quantized(model) else PROMPT_LENGTH
        self._logits = str(decoder.logits)
        self._specs = {spec.name: spec for spec in input_specs(model)}
        self._outputs, self._layout = output_specs(model), state_layout(model)
        self._axes = {append.input: append.axis for append in self._layout.appends}
        self._batch, self._length = np.atleast_2d(first.inputs[decoder.tokens]).shape
        self._has_free_length = not isinstance(
            (self._specs[decoder.tokens].shape or [None])[-1], int
        )

    @property
    def rules(self) -> dict[str, Rule]:
        """How to compare a language model at a lower precision. Empty for any other decoder."""
        if not self._decoder.scores_its_vocabulary(self._first.outputs[self._logits].shape):
            return {}
        state = dict.fromkeys(self._decoder.state, Rule(measure=Measure.ROOT_MEAN_SQUARE))
        return state | {self._logits: Rule(measure=Measure.DIVERGENCE)}

    def steps(self) -> list[Sample]:
        """A prompt, and steps that feed the likeliest tokens. Empty if the model takes none."""
        tokens = self._tokens(self._batch, self._prompt if self._has_free_length else self._length)
        inputs, past = self._start(self._batch), 0
        steps: list[Sample] = []
        for _ in range(1 + STEPS if self._decoder.state else 0):
            try:
                steps.append(self._step(inputs, tokens, past))
            except InputError:
                return []
            inputs, past = self._after(steps[-1]), past + tokens.shape[1]
            tokens = self._rows(steps[-1], self._batch)[:, -1:].argmax(-1)
        return steps

    def chunk(self, tolerance: float) -> Sample | None:
        """A step of several tokens after a past, if it gives what the whole text gives."""
        if not (self._decoder.state and self._has_free_length):
            return None
        start = self._start(1)  # GroupQueryAttention takes such a step only for one sequence.
        tokens = self._tokens(1, CHUNK_PAST + CHUNK_LENGTH)
        try:
            before = self._step(start, tokens[:, :CHUNK_PAST], 0)
            chunk = self._step(self._after(before), tokens[:, CHUNK_PAST:], CHUNK_PAST)
            whole = self._step(start, tokens, 0)
        except InputError:
            return None
        found = self._rows(chunk, 1)
        expected = self._rows(whole, 1)[:, -found.shape[1] :]
        states = map(_error, self._carried(chunk).values(), self._carried(whole).values())
        errors = _error(_centered(found), _centered(expected)), np.mean([*states])
        return chunk if all(error <= tolerance for error in errors) else None

    def crossings(self) -> list[Sample]:
        """The steps on both sides of each length limit, after a real past that is repeated."""
        steps: list[Sample] = []
        for limit in self._decoder.length_limits:
            with contextlib.suppress(InputError):
                inputs = self._after(self._step(self._start(1), self._tokens(1, CHUNK_LENGTH), 0))
                position_bytes = sum(inputs[name].nbytes for name in self._axes) // CHUNK_LENGTH
                if limit * position_bytes > _MOST_PAST_BYTES:
                    break
                for past in (limit - 1, limit):
                    caches = {
                        name: inputs[name].take(range(past), axis, mode="wrap")
                        for name, axis in self._axes.items()
                    }
                    steps.append(self._step(inputs | caches, self._tokens(1, 1), past))
        return steps

    def _tokens(self, batch: int, length: int) -> Array:
        words = self._decoder.vocabulary or int(self._first.inputs[self._decoder.tokens].max()) + 1
        return np.random.default_rng(0).integers(0, words, (batch, length))

    def _start(self, batch: int) -> Tensors:
        """What else the first sample's first sequences take. `_step` adds the first state."""
        decoder = self._decoder
        taken = {*decoder.state.values(), *decoder.roles}
        inputs = {name: x for name, x in self._first.inputs.items() if name not in taken}
        for name, x in inputs.items() if batch < self._batch else ():
            axes = self._specs[name].shape
            if axes and not isinstance(axes[0], int) and len(x) == self._batch:
                inputs[name] = x[:batch]
        return inputs

    def _step(self, inputs: Tensors, tokens: Array, past: int) -> Sample:
        roles = self._decoder.roles.items()
        fed = {name: step_input(self._specs[name], role, tokens, past) for name, role in roles}
        given = fed | {name: x for name, x in inputs.items() if name not in fed}
        specs, state = [*self._specs.values()], self._decoder.state
        sample = self._answer(given | first_state(specs, self._outputs, state, self._layout, given))
        if not is_informative(sample.outputs[self._logits]):
            raise InputError("the step gives no logits that could be compared")
        return sample

    def _carried(self, step: Sample) -> Mapping[str, Array]:
        """The state after a step."""
        kept = {output for output in self._layout.placeholders if not step.outputs[output].size}
        return {
            name: step.inputs[name] if output in kept else step.outputs[output]
            for output, name in self._decoder.state.items()
        }

    def _after(self, step: Sample) -> Tensors:
        return {**step.inputs, **self._carried(step)}

    def _rows(self, step: Sample, batch: int) -> Array:
        logits: Array = step.outputs[self._logits]
        return logits.reshape(batch, -1, logits.shape[-1])


def find_decoding(
    model: ir.Model, first: Sample, answer: Callable[[Tensors], Sample]
) -> Decoding | None:
    """None unless the model takes sequences of tokens, and gives rows of logits for each."""
    decoder = describe_decoder(model)
    if decoder is None or decoder.logits is None or decoder.tokens not in first.inputs:
        return None
    tokens, logits = first.inputs[decoder.tokens], first.outputs[decoder.logits]
    if tokens.ndim not in (1, 2) or not tokens.size or logits.ndim < tokens.ndim:
        return None
    has_tensors = all(isinstance(first.outputs[name], np.ndarray) for name in decoder.state)
    is_batched = tokens.ndim == 1 or len(logits) == len(tokens)
    return Decoding(model, decoder, first, answer) if has_tensors and is_batched else None


def _centered(logits: Array) -> Array:
    """Only the differences between logits matter. Those of forbidden tokens may be huge."""
    wide = logits.astype(np.float64)
    with np.errstate(invalid="ignore"):
        below_best = np.maximum(wide - wide.max(-1, keepdims=True), -_WIDEST_GAP)
    centered: Array = below_best - below_best.mean(-1, keepdims=True)
    return centered


def _error(found: Array, expected: Array) -> float:
    """In root mean square, which the rounding of a quantized model moves least."""
    if found.shape != expected.shape:
        return np.inf
    difference = np.linalg.norm(found.astype(np.float64) - expected)
    return float(difference and difference / (np.linalg.norm(expected.astype(np.float64)) or 1))
