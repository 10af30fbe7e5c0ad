"""How a model's batches are padded, as `graph/analysis/padding/` proves it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.specs import Array

SKIP_PADDING = "skip_padding"  # Its name in reports, and for `skip`.


class Padding(NamedTuple):
    """Rows lie along the first axis of inputs and outputs, and positions along inputs' second."""

    mask: str
    with_rows: Sequence[str]  # The inputs that have rows. The others serve the whole batch.
    with_positions: Sequence[str]
    position_axes: Mapping[str, Sequence[int]]  # Of each output.
    padding_dependent_outputs: Sequence[str]  # They may be other than 0 at the padding.
    longest: int  # The proof holds up to this length.
    limits: Mapping[str, Sequence[float]]  # It holds while these inputs are within (low, high).


def zero_hidden(answer: Mapping[str, Array], mask: Array, padding: Padding) -> None:
    """Set the outputs to 0 at the positions that the mask hides, in place."""
    for name in padding.padding_dependent_outputs if not mask.all() else ():
        for axis in padding.position_axes[name] if name in answer else ():
            by_position = np.moveaxis(answer[name], axis, 1)
            if by_position.shape[:2] == mask.shape:
                by_position[mask == 0] = 0
