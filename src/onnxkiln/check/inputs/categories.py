"""The categories and split thresholds in a tabular pipeline, traced back to its input columns.

Generated inputs are drawn from them. They are guesses: a wrong one only costs a retry.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxkiln.base.specs import Array
from onnxkiln.graph.nodes import operands
from onnxkiln.graph.operators import Kind, ml, operator
from onnxkiln.graph.signature import MAP_TYPE

_WORDS_IN_A_TEXT = 8


class Column(NamedTuple):
    input: str
    number: int | None  # Along the last axis. None stands for all.
    is_text: bool = False  # It is tokenized, so it gets sentences.


Known = Mapping[Column, Sequence[Any]]


def known_values(model: ir.Model) -> Known:
    """An encoder's categories override a tree's thresholds, as it may refuse any other value."""
    known: dict[Column, Sequence[Any]] = {}
    for node in reversed(model.graph):
        op = operator(node)
        if isinstance(op, ml.Tabular) and (columns := _columns(node.inputs[0])):
            for number, values in op.known_values().items():
                chosen = columns if number is None else columns[number:][:1]
                is_exact = number is None or columns[0].number is not None
                known |= {column: values for column in chosen if len(values) and is_exact}
    return known


def with_known_values(array: Array, name: str, known: Known, rng: np.random.Generator) -> Array:
    for column, values in known.items():
        if column.input != name:
            continue
        cells = array if column.number is None else array[..., column.number :][..., :1]
        picks = rng.integers(len(values), size=(cells.size, _WORDS_IN_A_TEXT)).tolist()
        if column.is_text:
            drawn = [" ".join(str(values[pick]) for pick in row) for row in picks]
        else:
            drawn = [values[row[0]] for row in picks]
        try:
            typed = np.array([*map(str, drawn)] if array.dtype.hasobject else drawn, array.dtype)
        except (ValueError, OverflowError):
            continue
        cells[...] = typed.reshape(cells.shape)
    return array


def draw_map(value: ir.Value, known: Known, rng: np.random.Generator) -> dict[Any, Any]:
    declared = value.meta[MAP_TYPE].map_type
    usual = ["a", "b", "c"] if declared.key_type == onnx.TensorProto.STRING else [0, 1, 2]
    keys = known.get(Column(str(value.name), None), usual)
    kind = onnx.helper.tensor_dtype_to_np_dtype(declared.value_type.tensor_type.elem_type or 1).kind
    convert = {"f": float, "i": int}.get(kind, str)
    return {keys[at]: convert(rng.uniform(1, 8)) for at in rng.integers(len(keys), size=8)}


def _columns(value: ir.Value | None, depth: int = 32) -> list[Column]:
    """Where each column of a value comes from, or nothing if that cannot be traced."""
    if value is None or not depth:
        return []
    if (node := value.producer()) is None:
        width = value.shape[-1] if value.shape is not None and len(value.shape) > 1 else None
        numbers = range(width) if isinstance(width, int) and width < 1 << 16 else [None]
        return [Column(str(value.name), n) for n in numbers] if value.is_graph_input() else []
    op = operator(node)
    if op.concatenates:
        parts = [_columns(part, depth // 2) for part in operands(node)]
        return [column for part in parts for column in part] if all(parts) else []
    columns = _columns(op.optional(0), depth - 1)
    is_numbered = bool(columns) and columns[0].number is not None
    if is_numbered and (picked := op.picked_columns(len(columns))) is not None:
        return [columns[at] for at in picked if -len(columns) <= at < len(columns)]
    if op.tokenizes:
        return [column._replace(is_text=True) for column in columns]
    return columns if op.passes_columns or op.kind in Kind.MOVEMENT | Kind.CONVERSION else []
