"""Derives `base.decoder.DecoderSpec` from a graph."""

from collections.abc import Sequence

import onnx_ir as ir

from onnxkiln.base.decoder import DecoderSpec, InputRole
from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.state import Append
from onnxkiln.graph.analysis.appends import find_appends
from onnxkiln.graph.analysis.lengths import find_length_dependence
from onnxkiln.graph.analysis.uses import Use, use_of
from onnxkiln.graph.conventions import role_named, usual_pairs
from onnxkiln.graph.signature import input_specs, output_specs


def describe_decoder(model: ir.Model) -> DecoderSpec | None:
    """None if the model takes no tokens. Only the check can tell whether it `takes_chunks`."""
    decoder = _without_lengths(model)
    if decoder is None or not (decoder.state and decoder.logits) or decoder.takes_one_token:
        return decoder
    limits, longest = find_length_dependence(model, decoder.roles)
    return decoder._replace(length_limits=limits, longest_chunked=longest)


def scores_its_vocabulary(model: ir.Model) -> bool:
    decoder, shapes = _without_lengths(model), {s.name: s.shape for s in output_specs(model)}
    return decoder is not None and decoder.scores_its_vocabulary(shapes.get(decoder.logits or ""))


def input_roles(model: ir.Model) -> dict[str, InputRole]:
    """Also of a decoder that takes embeddings in place of tokens."""
    if decoder := _without_lengths(model):
        return dict(decoder.roles)
    return {spec.name: role for spec in input_specs(model) if (role := role_named(spec.name))}


def _without_lengths(model: ir.Model) -> DecoderSpec | None:
    inputs, outputs = input_specs(model), output_specs(model)
    if not any(spec.dtype.kind in "iu" for spec in inputs):
        return None
    appends = [found.append for found in find_appends(model)]
    state = usual_pairs(inputs, outputs, appends)
    values = {value.name: value for value in model.graph.inputs}
    rest = [spec for spec in inputs if spec.name not in state.values()]
    roles = {spec.name: role for spec in rest if (role := role_named(spec.name))}
    unknown = {
        spec: use_of(values[spec.name])
        for spec in rest
        if spec.name not in roles and spec.dtype.kind in "biu" and not spec.optional
    }
    totals = _total_axes(appends, outputs)
    for spec, use in unknown.items():
        if use.is_mask and spec.shape and len(spec.shape) == 2 and spec.shape[1] in totals:
            roles[spec.name] = InputRole.MASK
    floats = [spec for spec in outputs if spec.dtype.kind == "f" and spec.name not in state]
    if InputRole.TOKENS not in roles.values():
        found = _tokens_among({s: use for s, use in unknown.items() if s.name not in roles}, floats)
        if found is None:
            return None
        roles[found] = InputRole.TOKENS
    tokens = next(spec for spec in rest if roles.get(spec.name) is InputRole.TOKENS)
    vocabulary = use_of(values[tokens.name]).table_size
    takes_one_token = tokens.shape is not None and tokens.shape[-1:] == (1,)
    return DecoderSpec(roles, _logits_among(floats, vocabulary), vocabulary, state, takes_one_token)


def _total_axes(appends: Sequence[Append], outputs: Sequence[TensorSpec]) -> set[str]:
    """The names of the axes that count the past and the new positions together."""
    shapes = {spec.name: spec.shape or () for spec in outputs}
    axes = (axis for each in appends for axis in shapes[each.output][each.axis : each.axis + 1])
    return {axis for axis in axes if isinstance(axis, str)}


def _tokens_among(uses: dict[TensorSpec, Use], outputs: Sequence[TensorSpec]) -> str | None:
    """The input that indexes a table as long as an output is wide, or else the only integers."""
    widths = {spec.shape[-1] for spec in outputs if spec.shape} - {None}
    sequences = [spec for spec in uses if spec.shape is None or len(spec.shape) in (1, 2)]
    integers = [spec for spec in sequences if spec.dtype.kind != "b"]
    found = [spec for spec in integers if uses[spec].table_size in widths] or integers
    return found[0].name if len(found) == 1 else None


def _logits_among(outputs: Sequence[TensorSpec], vocabulary: int | None) -> str | None:
    named = [spec for spec in outputs if "logit" in spec.name.lower()]
    # Hidden states look like logits, and their greatest feature like a token.
    others = [s for s in outputs if not any(word in s.name for word in ("hidden", "embedding"))]
    wide = [
        spec for spec in named or others if vocabulary and (spec.shape or ())[-1:] == (vocabulary,)
    ]
    return next((spec.name for spec in wide or named or others), None)
