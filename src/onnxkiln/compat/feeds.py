"""Reads a run's inputs as leniently as ONNX Runtime does, and refuses them as it would."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.compat.errors import MissingInput, WrongArgument
from onnxkiln.compat.io_binding import as_array
from onnxkiln.runtime.session import Session, executor_of


def converted(
    session: Session, feed: Mapping[str, Any], sizes: Mapping[str, int]
) -> Mapping[str, Any]:
    """ONNX Runtime casts lists, unwraps its own values, and takes any shape for a scalar.

    `sizes` are the overridden dimensions.
    """
    if not isinstance(feed, Mapping):
        return feed
    specs, inputs = executor_of(session).signature.inputs, dict(feed)
    for name, value in feed.items():
        spec = specs.get(name)
        if type(value).__name__ == "OrtValue":
            value = inputs[name] = as_array(value)
        if spec is None:
            continue
        if spec.dtype.hasobject:
            if isinstance(value, np.ndarray) and value.dtype.kind in "SV":
                inputs[name] = _decoded(value, spec)
            continue
        if type(value) is list:
            value = _cast(value, spec)
        if sizes:
            _require_overridden_sizes(spec, np.shape(value), sizes)
        is_one_number = spec.shape == () and isinstance(value, np.ndarray) and value.size == 1
        inputs[name] = value.reshape(()) if is_one_number else value
    return inputs


def more_exactly(
    error: InputError, session: Session, inputs: Mapping[str, Any], wanted: Sequence[str] | None
) -> InputError:
    """Tell apart the faults for which ONNX Runtime has different classes."""
    try:
        executor_of(session).request(inputs, wanted)
    except InputError:
        given = list(inputs) if isinstance(inputs, Mapping) else []
        missing = [s.name for s in session.inputs if not s.optional and s.name not in given]
        if not missing:
            return WrongArgument(*error.args)
        return MissingInput(  # Programs look for ONNX Runtime's words.
            f"{error}. Required inputs ({missing}) are missing from input feed ({given})."
        )
    return error


def _cast(values: list[Any], spec: TensorSpec) -> Array:
    try:
        return np.array(values, spec.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f'input "{spec.name}" cannot be read as {spec.dtype}: {error}') from None


def _decoded(values: Array, spec: TensorSpec) -> Array:
    try:
        texts = [bytes(each).decode() for each in values.flat]
    except UnicodeError as error:
        raise InputError(f'input "{spec.name}" is not UTF-8: {error}') from None
    return np.array(texts, object).reshape(values.shape)


def _require_overridden_sizes(
    spec: TensorSpec, shape: tuple[int, ...], sizes: Mapping[str, int]
) -> None:
    for axis, size in zip(spec.shape or (), shape, strict=False):
        if isinstance(axis, str) and sizes.get(axis, size) != size:
            raise WrongArgument(
                f'input "{spec.name}" has shape {shape}, but {axis} is overridden as {sizes[axis]}'
            )
