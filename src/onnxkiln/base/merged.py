"""The mapping of merged inputs in a model's metadata. A merged input is its members, stacked."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError, ModelError

# JSON: {"groups": {merged name: [member names]}, "order": [the original inputs' names]}.
METADATA_KEY = "onnxkiln.merged_inputs"

Groups = Mapping[str, Sequence[str]]


def encode_mapping(groups: Groups, order: Sequence[str]) -> str:
    return json.dumps({"groups": groups, "order": order}, separators=(",", ":"))


def decode_mapping(metadata: Mapping[str, str]) -> tuple[Groups, Sequence[str]]:
    """The groups and the original order of inputs. Both are empty if nothing is merged."""
    if METADATA_KEY not in metadata:
        return {}, ()
    try:
        stored = json.loads(metadata[METADATA_KEY])
        groups, order = stored["groups"], stored["order"]
        lists = [order, *groups.values()]
        if all(type(names) is list and {*map(type, names)} == {str} for names in lists):
            return groups, order
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise ModelError(f'the metadata "{METADATA_KEY}" is damaged. Merge the inputs again.')


def stack_inputs(metadata: Mapping[str, str], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Inputs under their original names, as the model with this metadata takes them."""
    stacked = dict(inputs)
    for name, members in decode_mapping(metadata)[0].items():
        if name not in stacked and all(member in stacked for member in members):
            try:
                stacked[name] = np.stack([stacked.pop(member) for member in members])
            except ValueError:
                raise InputError(f'the inputs merged into "{name}" differ in shape') from None
    return stacked


def stack_shapes(
    metadata: Mapping[str, str], shapes: Mapping[str, Sequence[int | None]]
) -> dict[str, tuple[int | None, ...]]:
    """Shapes given for members, as shapes of the inputs that they are merged into."""
    stacked = {name: tuple(shape) for name, shape in shapes.items()}
    for name, members in decode_mapping(metadata)[0].items():
        for member in members:
            if member in stacked:
                shape = (len(members), *stacked.pop(member))
                if stacked.setdefault(name, shape) != shape:
                    raise InputError(f'the inputs merged into "{name}" must be given one shape')
    return stacked
