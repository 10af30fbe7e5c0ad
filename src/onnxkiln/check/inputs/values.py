"""Values for one input that suit what the graph does with it."""

from enum import Enum

import numpy as np

from onnxkiln.base.specs import Array, DType
from onnxkiln.graph.analysis.uses import Use


class Style(Enum):
    """Kinds of values. The first tests a model best, and the last is the likeliest to be valid."""

    VARIED = "varied"
    MILD = "mild"  # Positive floats, small indices, and masks that hide nothing.
    ONES = "ones"
    ZEROS = "zeros"


def draw(
    dtype: DType,
    shape: tuple[int, ...],
    use: Use,
    *,
    style: Style,
    turn: int,
    length: int,
    rng: np.random.Generator,
) -> Array:
    """`turn` numbers the sample, so that an input that selects a branch takes each of its values.

    `length` is that of the model's sequences, for an input that says how much of them is used.
    """
    if dtype.kind in "OSU":
        return rng.choice(["onnx", "kiln", "a b", "7"], shape).astype(object)
    if use.is_shape:
        values = np.resize([1] * (int(np.prod(shape)) - 1) + [-1], shape)
    elif dtype.kind in "iu" and _is_switch(shape, use):
        values = np.full(shape, _setting(use, turn if style is Style.VARIED else 0))
    elif style in (Style.ONES, Style.ZEROS):
        values = np.full(shape, style is Style.ONES or use.is_divisor)
    elif len(shape) > 1 and (dtype.kind == "b" or (use.is_mask and not use.table_size)):
        values = _mask(shape, style, rng)
    elif dtype.kind == "b":
        values = np.resize(np.roll([True, False, False, True, True], -turn), shape)
    elif dtype.kind in "iu" or use.table_size:
        values = _integers(dtype, shape, use, style, length, rng)
    else:
        values = _floats(shape, use, style, rng)
    return np.asarray(values).astype(dtype)


def _is_switch(shape: tuple[int, ...], use: Use) -> bool:
    return bool(use.compared_with) and use.table_size is None and shape in ((), (1,))


def _setting(use: Use, turn: int) -> int:
    """Each value that the graph tests for, and then one for the other branch.

    Half is a good guess for that one: beside 16,000 samples a second, the other rate is 8,000.
    """
    settings = [*use.compared_with, max(use.compared_with) // 2 or max(use.compared_with) + 1]
    return settings[turn % len(settings)]


def _mask(shape: tuple[int, ...], style: Style, rng: np.random.Generator) -> Array:
    """Rows padded at the end. No row is fully masked, as engines may disagree on such a row."""
    length = shape[-1]
    kept = np.full((*shape[:-1], 1), length)
    if style is Style.VARIED and length > 1 and kept.size:
        kept = rng.integers((length + 1) // 2, length, kept.shape)
        if kept.size > 1:
            kept.flat[0] = length
    return np.arange(length) < kept


def _integers(
    dtype: DType,
    shape: tuple[int, ...],
    use: Use,
    style: Style,
    length: int,
    rng: np.random.Generator,
) -> Array:
    if use.table_size is not None:
        rows = use.table_size if style is Style.VARIED else (use.table_size + 1) // 2
        return rng.integers(0, rows, shape)
    if use.is_length and len(shape) <= 1:
        lengths = rng.integers((length + 1) // 2, length + 1, shape)
        lengths.flat[:1] = length
        return lengths
    if style is Style.MILD:
        return rng.integers(1 if use.is_divisor else 0, 3 if use.is_divisor else 2, shape)
    if dtype.itemsize == 1 and not use.is_divisor:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
    return rng.integers(1, 8, shape)


def _floats(shape: tuple[int, ...], use: Use, style: Style, rng: np.random.Generator) -> Array:
    if use.steers_sizes and len(shape) <= 1:
        # A speed or a scale. Near zero it could ask for hours of speech, or for none.
        return rng.uniform(1.0, 1.25, shape)
    if style is Style.MILD:
        return rng.uniform(0.1, 0.9, shape)
    return rng.normal(0, 0.25 if use.steers_sizes else 1, shape)
