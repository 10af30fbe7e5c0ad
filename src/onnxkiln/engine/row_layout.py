"""What the host of an export and the runtime agree on about padded batches, beside `abi.py`.

The runtime's functions, which `compiler/runtime/rows.py` emits. All need `Header.padding`.

    start_rows(model, inputs) -> batch    0 if the inputs must run as they are.
    walk_rows(batch, threads, budget) -> status
    take_joined(batch, number) -> tensor  The host now owns this output.
    finish_rows(batch)
    zero_hidden(model, inputs, number, tensor)      For each output of every run, split or not.

`inputs` are a request's words for the model's inputs. The status is RUNNING, DONE or FAILED. After
FAILED the host runs the inputs as they are, which gives the answer or the error.
"""

from collections.abc import Sequence

import numpy as np

from onnxkiln.base.padding import Padding
from onnxkiln.base.specs import TensorSpec
from onnxkiln.engine.header import ONNX_TYPES, PaddedInput, PaddedOutput, RowLayout

READABLE_TYPES = [name for name in ONNX_TYPES if name != "object"]


def describe_rows(
    padding: Padding, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], zeroes: bool
) -> RowLayout:
    """With `zeroes`, outputs that depend on the padding are 0 there."""
    padded_inputs = [
        PaddedInput(
            onnx_type=ONNX_TYPES[spec.dtype.name],
            item_size=spec.dtype.itemsize,
            rank=len(spec.shape or ()),
            has_rows=spec.name in padding.with_rows,
            has_positions=spec.name in padding.with_positions,
            limits=tuple(np.array(padding.limits.get(spec.name, ()), "f8").view("i8").tolist()),
        )
        for spec in inputs
    ]
    padded_outputs = [
        PaddedOutput(
            item_size=spec.dtype.itemsize,
            rank=len(spec.shape or ()),
            position_axes=tuple(padding.position_axes[spec.name]),
            is_zeroed=zeroes and spec.name in padding.padding_dependent_outputs,
            shows_padding=not zeroes and spec.name in padding.padding_dependent_outputs,
        )
        for spec in outputs
    ]
    return RowLayout(
        mask=[spec.name for spec in inputs].index(padding.mask),
        longest=padding.longest,
        highest_rank=max(each.rank for each in padded_inputs),
        inputs=tuple(padded_inputs),
        outputs=tuple(padded_outputs),
    )
