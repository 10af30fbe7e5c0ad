"""Checks the arguments of a run against what the model takes and gives.

What comes out of here is what `runner.Request` promises. The caller's arrays are never changed,
and are copied only when a kernel could not read them as they are.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.specs import LONGEST_AXIS, Array, TensorSpec

_REMEMBERED_ARRAYS = 2048  # Bounds the memory that remembering valid calls takes.
_LISTED_NAMES = 12


class SizesDisagree(InputError):
    """Two axes that share a name differ in size."""


class Signature:
    """The inputs and outputs of one model. Safe from many threads."""

    def __init__(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> None:
        self.inputs = {spec.name: spec for spec in inputs}
        self.outputs = {spec.name: spec for spec in outputs}
        self._required = {spec.name for spec in inputs if not spec.optional}
        self._object_inputs = [spec.name for spec in inputs if spec.dtype.hasobject]
        self._valid_calls: set[tuple[object, ...]] = set()

    def check_inputs(self, given: Mapping[str, Any]) -> dict[str, Array]:
        """The inputs as contiguous, aligned arrays, in a dict of their own."""
        if type(given) is not dict and not isinstance(given, Mapping):
            raise InputError(
                f"inputs must be a dict of name to array, not {type(given).__name__}. "
                f"The model takes {listed(self.inputs)}"
            )
        inputs = self._as_arrays({**given})
        for name in self._object_inputs:
            try:
                _encode_strings(inputs.get(name))
            except UnicodeEncodeError as error:
                raise InputError(f'input "{name}" {describe_surrogate(error)}') from None
            except UnicodeDecodeError:
                raise InputError(f'input "{name}" holds bytes that are not UTF-8') from None
        return inputs

    def _as_arrays(self, inputs: dict[str, Any]) -> dict[str, Array]:
        traits: list[object] = []  # All that checking looks at. Equal calls are equally valid.
        try:
            for name, x in inputs.items():
                traits += name, type(x), x.dtype, x.shape, x.flags.num
        except AttributeError:  # Not everything is an array yet.
            return self._converted(inputs)
        if (call := tuple(traits)) in self._valid_calls:
            return inputs

        arrays = self._converted(inputs)
        if all(arrays[name] is value for name, value in inputs.items()):
            if len(self._valid_calls) > _REMEMBERED_ARRAYS // (len(inputs) + 1):
                self._valid_calls.clear()
            self._valid_calls.add(call)
        return arrays

    def check_outputs(self, names: Iterable[str]) -> tuple[str, ...]:
        """The names of the outputs that were asked for, each once."""
        if isinstance(names, str):
            names = [names]
        if not isinstance(names, Iterable):
            raise InputError(f"outputs must be a list of names, not {type(names).__name__}")
        wanted = tuple(names)
        for name in wanted:
            if not isinstance(name, str) or name not in self.outputs:
                raise InputError(unknown_name("output", name, self.outputs))
        if not wanted:
            raise InputError("outputs is empty. Pass None to get all of them")
        return tuple(dict.fromkeys(wanted))

    def check_buffers(
        self, out: Mapping[str, Array], inputs: Mapping[str, Any], wanted: Sequence[str] | None
    ) -> dict[str, Array]:
        """The caller's buffers, if outputs can be written straight into them."""
        if not isinstance(out, Mapping):
            raise InputError(f"out must be a dict of name to array, not {type(out).__name__}")
        buffers: dict[str, Array] = {}
        for name, buffer in out.items():
            if name not in self.outputs:
                raise InputError(unknown_name("output", name, self.outputs))
            if wanted is not None and name not in wanted:
                raise InputError(f'there is a buffer for output "{name}", which was not asked for')
            fault = (
                _buffer_fault(buffer, self.outputs[name])
                or _overlap(buffer, inputs, "input")
                or _overlap(buffer, buffers, "the buffer for output")
            )
            if fault:
                raise InputError(f'the buffer for output "{name}" {fault}')
            buffers[name] = buffer
        return buffers

    def _converted(self, inputs: dict[str, Any]) -> dict[str, Array]:
        if not self._required <= inputs.keys() <= self.inputs.keys():
            raise InputError(self._wrong_names(inputs))
        arrays = {}
        sizes: dict[str, tuple[int, str]] = {}
        for name, spec in self.inputs.items():
            if name not in inputs:
                continue
            is_container = spec.optional or type(inputs[name]) in (list, dict)
            if spec.dtype.hasobject and spec.shape is None and is_container:
                # The runner checks sequences, maps and optional values.
                arrays[name] = inputs[name]
                continue
            array = _as_array(inputs[name], spec)
            _check_shape(array.shape, spec, sizes)
            flags = array.flags
            is_plain = array.dtype == spec.dtype and flags.c_contiguous and flags.aligned
            arrays[name] = array if is_plain else np.array(array, spec.dtype, order="C")
        return arrays

    def _wrong_names(self, inputs: Collection[str]) -> str:
        absent = [name for name in self.inputs if name not in inputs]
        missing = [name for name in absent if name in self._required]
        lack = f"input {listed(missing)} is missing"
        if len(missing) > 1:
            lack = f"inputs {listed(missing)} are missing"
        for name in inputs:
            if name not in self.inputs:
                message = unknown_name("input", name, self.inputs, likely=absent)
                return f"{lack}, and {message}" if missing else message
        return lack


def _encode_strings(value: object) -> None:
    """Raise a UnicodeError if an array, a sequence or a map holds text that is not valid UTF-8."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        value = value.ravel().tolist()
    elif isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        try:
            "".join(filterfalse(str.isascii, value)).encode()
        except TypeError:  # Not all of them are strings.
            for each in value:
                if not isinstance(each, float | int):
                    _encode_strings(each)
    elif isinstance(value, str):
        value.encode()
    elif isinstance(value, bytes):
        value.decode()


def describe_surrogate(error: UnicodeEncodeError) -> str:
    return (
        f"holds U+{ord(error.object[error.start]):04X}, half of a surrogate pair. "
        "The text was cut inside a character, or decoded from bytes that are not UTF-8"
    )


def _as_array(value: object, spec: TensorSpec) -> Array:
    """`value` as an array that fits the input's dtype. Only Python's own values may be cast."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f'input "{spec.name}" is not an array: {error}') from None
    if not (array.dtype == spec.dtype or _converts_exactly(value, array, spec)):
        found = array.dtype if hasattr(value, "dtype") else _python_type(value, array)
        wanted = "strings" if spec.dtype.hasobject else spec.dtype
        advice = f'. Convert it with .astype("{spec.dtype}")' if array.dtype.kind in "biuf" else ""
        raise InputError(f'input "{spec.name}" is {found}, but the model takes {wanted}{advice}')
    return array


def _converts_exactly(value: object, array: Array, spec: TensorSpec) -> bool:
    have, want = array.dtype, spec.dtype
    if want.hasobject:
        return have.kind in "UT"
    if hasattr(value, "dtype"):
        return not have.isnative and have.newbyteorder() == want
    if array.size == 0:
        return True
    if want.kind in "iu" and have.kind in "iu":
        return np.iinfo(want).min <= int(array.min()) and int(array.max()) <= np.iinfo(want).max
    return want.kind == "f" and have.kind in "iuf"


def _python_type(value: object, array: Array) -> str:
    if array.ndim == 0:
        return f"{value!r:.40}"
    return f"a {type(value).__name__} of {array.dtype}"


def _check_shape(
    shape: tuple[int, ...], spec: TensorSpec, sizes: dict[str, tuple[int, str]]
) -> None:
    """`sizes` holds each named size that is known so far, with the input that gave it."""

    def fault(cause: str) -> str:
        return f'input "{spec.name}" has shape {shape}, {cause}'

    if shape and max(shape) > LONGEST_AXIS:
        raise InputError(fault(f"but no axis may be longer than {LONGEST_AXIS}"))
    if spec.shape is None:
        return
    if len(shape) != len(spec.shape):
        ranks = f"of rank {len(shape)}, but the model takes rank {len(spec.shape)}"
        raise InputError(fault(f"{ranks}: {spec.shape}"))
    for size, axis in zip(shape, spec.shape, strict=True):
        if isinstance(axis, str):
            known, giver = sizes.setdefault(axis, (size, spec.name))
            if size != known:
                raise SizesDisagree(fault(f'but "{giver}" makes {axis} {known}'))
        elif axis is not None and size != axis:
            raise InputError(fault(f"but the model takes {spec.shape}"))


def _buffer_fault(buffer: object, spec: TensorSpec) -> str | None:
    if not isinstance(buffer, np.ndarray):
        return f"must be a NumPy array, not {type(buffer).__name__}"
    if buffer.dtype != spec.dtype:
        return f"is {buffer.dtype}, but the model gives {spec.dtype}"
    flags = buffer.flags
    if not flags.writeable:
        return "is read-only"
    if not (flags.c_contiguous and flags.aligned):
        return "must be C-contiguous and aligned, as numpy.empty makes it"
    return None


def _overlap(buffer: Array, others: Mapping[str, Any], kind: str) -> str | None:
    for name, other in others.items():
        if not isinstance(other, np.ndarray) or not np.may_share_memory(buffer, other):
            continue
        if np.shares_memory(buffer, other):  # Exact, and slower: a strided input may interleave.
            return f'overlaps {kind} "{name}"'
    return None


def unknown_name(
    kind: str, name: object, known: Collection[str], likely: Collection[str] | None = None
) -> str:
    """Say that the model has no such name, and which of the `likely` ones may have been meant."""
    import difflib

    candidates = {each.lower(): each for each in (known if likely is None else likely)}
    close = difflib.get_close_matches(str(name).lower(), candidates, n=1)
    hint = f'Did you mean "{candidates[close[0]]}"?' if close else f"It has {listed(known)}"
    return f'the model has no {kind} "{name}". {hint}'


def listed(names: Collection[str]) -> str:
    """Names in quotes, cut short if there are many."""
    shown = ", ".join(f'"{name}"' for name in list(names)[:_LISTED_NAMES]) or "none"
    more = len(names) - _LISTED_NAMES
    return f"{shown} and {more} more" if more > 0 else shown
