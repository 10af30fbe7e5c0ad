"""What the names that exporters usually give to inputs and outputs mean.

This module does not import onnx, because streams and generators use it on a warm start.
"""

import re
from collections.abc import Sequence

from onnxkiln.base.decoder import InputRole
from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.state import Append, mismatch

_USUAL_NAMES = {
    InputRole.TOKENS: "input_ids",
    InputRole.MASK: "(attention_|attn_)?mask",
    InputRole.POSITIONS: "position_ids|positions|cache_position",
    InputRole.HAS_PAST: "use_cache_branch",
    InputRole.LOGITS_TO_KEEP: "(num_)?logits_to_keep",
    InputRole.PAST_LENGTH: "past_sequence_length",
    InputRole.TOTAL_LENGTH: "total_sequence_length",
}

# Words by which exporters tell the two ends of a state apart, as in "present.0.key" and
# "past_key_values.0.key", "new_cache" and "cache", or "h_out" and "h_in".
_OUTPUT_WORDS = r"present(?:_key_values)?|new|next|updated|final|out|output(?!_(?:\d|ids))"
_INPUT_WORDS = r"past(?:_key_values)?|old|prev(?:ious)?|init(?:ial)?|in(?:put)?"


def role_named(name: str) -> InputRole | None:
    """The role of a decoder's input, if it has one of the usual names."""
    name = name.lower().removeprefix("decoder_")
    return next((role for role, usual in _USUAL_NAMES.items() if re.fullmatch(usual, name)), None)


def usual_pairs(
    inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], appends: Sequence[Append] = ()
) -> dict[str, str]:
    """Map each state output to the input that it feeds: from `appends`, or else by their names."""
    pairs = {append.output: append.input for append in appends}
    free = {
        stem: spec
        for spec in inputs
        if spec.name not in pairs.values()
        for stem in _stems(spec.name, _INPUT_WORDS, "0")
    }
    for output in outputs:
        for stem in _stems(output.name, _OUTPUT_WORDS, "n") - {output.name.lower()}:
            partner = free.get(stem)
            if partner and partner.name not in pairs.values() and not mismatch(output, partner):
                pairs.setdefault(output.name, partner.name)
    return pairs


def _stems(name: str, words: str, suffix: str) -> set[str]:
    """The name without one of `words`, or without `suffix`, as in "h0", "hn" and "stateN"."""
    name = name.lower()
    unmarked = re.sub(rf"(?<![a-z])(?:{words})(?![a-z])", "", name, count=1)
    stems = {name, unmarked, name.removesuffix(suffix)}
    if unmarked != name and re.fullmatch(r"past|present", name):
        return {"past"}
    return {re.sub(r"[._/]+", "_", stem).strip("_") for stem in stems} - {""}
