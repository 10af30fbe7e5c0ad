"""Strings and maps, which are Python objects outside a run and numbers inside it.

A string is its number in a table, so equal strings are equal numbers. The table starts with the
model's own strings, and each run adds those that it meets. A map input is a tensor of keys and one
of values. A list of maps that all have the same keys is a matrix, with a column for each key.
An input that the model tokenizes is tokenized here, before the run, which so needs no host call.
"""

import array
import collections
import itertools
import json
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.runner import copy_into
from onnxkiln.base.specs import Array, DType
from onnxkiln.engine.containers import container_parts, pack, unpack
from onnxkiln.engine.header import EntryPoint, ObjectTypes

# An int64 that cannot be mistaken for a number. NumPy has no other such type.
STRING: DType = np.dtype("m8[ns]")

_FEW_MAPS = 8
_PYTHON_TYPES = {STRING.kind: (str,), "f": (int, float, np.integer, np.floating)}


def map_parts(name: str) -> tuple[str, str]:
    """The names under which a plan takes the keys and the values of a map."""
    return f"{name}[keys]", f"{name}[values]"


class Objects:
    """What a model's header says about its strings, maps and containers."""

    def __init__(self, stated: ObjectTypes, entry: EntryPoint) -> None:
        self.strings = np.array(stated.strings, object)
        self.numbers = {text: number for number, text in enumerate(stated.strings)}
        self.map_inputs = stated.map_inputs
        self.container_inputs = stated.container_inputs
        self.container_outputs = stated.container_outputs
        self.dtypes = {spec.name: np.dtype(spec.dtype) for spec in entry.inputs}
        self.token_inputs = [
            (name, each.source, _tokenizer(each.settings))
            for name, each in stated.token_inputs.items()
        ]
        self.string_inputs = [
            name
            for name, dtype in self.dtypes.items()
            if dtype == STRING and name not in stated.token_inputs
        ]
        self.has_inputs = bool(self.string_inputs or self.map_inputs or self.container_inputs)
        strings = (spec.name for spec in entry.outputs if spec.dtype == STRING)
        self.outputs = {*strings, *stated.map_outputs, *stated.container_outputs}
        # Each key with its column, sorted as ONNX Runtime's maps are.
        self.map_outputs = {
            name: sorted({key: column for column, key in enumerate(each.keys)}.items())
            for name, each in stated.map_outputs.items()
        }


class Codec:
    """Converts the objects of one run."""

    def __init__(self, objects: Objects, out: Mapping[str, Array]) -> None:
        self._objects, self._out = objects, out
        self.numeric_buffers = out and {n: x for n, x in out.items() if not x.dtype.hasobject}
        self._added: dict[str, int] = {}

    def encode_inputs(self, given: Mapping[str, Any]) -> dict[str, Array]:
        inputs = dict(given)
        for name in self._objects.map_inputs:
            inputs.update(self._split_map(name, inputs.pop(name)))
        for name, kind in self._objects.container_inputs.items():
            dtype = self._objects.dtypes[container_parts(name)[0]]
            value = inputs.pop(name, None)
            inputs.update(pack(name, value, dtype, kind.is_sequence, kind.is_optional))
        for name, source, tokenize in self._objects.token_inputs:
            texts = inputs[source].ravel().tolist()
            tokens, width = tokenize([*map(str, texts)])
            inputs[name] = self._numbered(tokens, (len(texts), width))
        for name in self._objects.string_inputs:
            if name in inputs and inputs[name].dtype != STRING:
                inputs[name] = self.encode(inputs[name])
        return inputs

    def decode_outputs(self, names: Sequence[str], outputs: Mapping[str, Array]) -> dict[str, Any]:
        answer, objects = {}, self._objects.outputs
        for name in names:
            answer[name] = self._decode_output(name, outputs) if name in objects else outputs[name]
        return answer

    def _decode_output(self, name: str, outputs: Mapping[str, Array]) -> Any:
        if kind := self._objects.container_outputs.get(name):
            if name in self._out:
                raise InputError(f'output "{name}" is no tensor, so no buffer can take it')
            return unpack(name, outputs, kind.is_sequence)
        found = outputs[name]
        if (columns := self._objects.map_outputs.get(name)) is not None:
            if name in self._out:
                raise InputError(f'output "{name}" is a list of maps, which no buffer can take')
            return _maps(columns, found)
        if (buffer := self._out.get(name)) is None:
            return self.decode(found)
        copy_into({name: buffer}, {name: self.decode(found)})
        return buffer

    def encode(self, strings: Array) -> Array:
        """Whatever is no string counts as its `str`, as on ONNX Runtime."""
        return self._numbered([*map(str, strings.ravel().tolist())], strings.shape)

    def _numbered(self, texts: list[str], shape: tuple[int, ...]) -> Array:
        known, added = self._objects.numbers, self._added
        numbers: list[Any] = [*map(known.get, texts)]
        if None in numbers:
            numbers = [
                added.setdefault(text, len(known) + len(added)) if number is None else number
                for number, text in zip(numbers, texts, strict=True)
            ]
        return np.ndarray(shape, STRING, array.array("q", numbers or [0]))

    def decode(self, numbers: Array) -> Array:
        strings, places = self._objects.strings, numbers.view(np.int64).reshape(-1)
        texts: Array = strings.take(places, mode="clip")
        if self._added:
            new = places >= len(strings)
            texts[new] = np.array(list(self._added), object)[places[new] - len(strings)]
        return texts.reshape(numbers.shape)

    def _split_map(self, name: str, given: object) -> dict[str, Array]:
        if isinstance(given, list) and len(given) == 1:
            (given,) = given
        if not isinstance(given, dict):
            raise InputError(f'input "{name}" must be one dict, not {given!r:.60}')
        parts = {}
        for part, items in zip(map_parts(name), ([*given], [*given.values()]), strict=True):
            dtype = self._objects.dtypes[part]
            kinds = _PYTHON_TYPES.get(dtype.kind, (int, np.integer))
            for item in items:
                if not isinstance(item, kinds):
                    wanted = "strings" if dtype == STRING else dtype
                    raise InputError(f'input "{part}" holds {item!r:.40}, but must hold {wanted}')
            try:
                parts[part] = np.array(items, object if dtype == STRING else dtype)
            except OverflowError:
                raise InputError(f'input "{part}" holds a number too large for {dtype}') from None
        return parts


def _tokenizer(settings: str) -> Callable[[Sequence[str]], tuple[list[str], int]]:
    from onnxkiln.engine.host.strings import Tokenizer  # Few models need it.

    return Tokenizer(**json.loads(settings))


def _maps(columns: Sequence[tuple[Any, int]], matrix: Array) -> list[dict[Any, float]]:
    if len(matrix) < _FEW_MAPS:
        rows: list[Any] = matrix.tolist()
        for number, row in enumerate(rows):  # For one row, comprehensions take twice as long.
            rows[number] = found = {}
            for key, column in columns:
                found[key] = row[column]
        return rows
    # Filled a column at a time by loops in C, which is several times as fast.
    maps = list(map(dict.copy, itertools.repeat(dict.fromkeys(dict(columns), 0.0), len(matrix))))
    for key, column in columns:
        values = matrix[:, column].tolist()
        collections.deque(map(operator.setitem, maps, itertools.repeat(key), values), 0)
    return maps
