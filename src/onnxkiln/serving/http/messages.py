"""Reads inference requests and writes their responses, with the binary tensor extension."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeVar

import numpy as np
import orjson

from onnxkiln.base.errors import InputError, UnsupportedError
from onnxkiln.base.signature import Signature, describe_surrogate, unknown_name
from onnxkiln.base.specs import LONGEST_AXIS, Array, TensorSpec
from onnxkiln.serving.http import tensors

T = TypeVar("T")

Part = bytes | memoryview

QUICK_BYTES = 256 << 10  # Any JSON up to this size is parsed in a few tens of milliseconds.
_MOST_AXES = 32
# Each string becomes an object, and those of a request are made without letting go of the GIL.
_MOST_STRINGS = 1 << 20
_KINDS = {
    str: "a string",
    list: "a list",
    dict: "an object",
    bool: "true or false",
    int: "a whole number",
}
# Parameters of Triton's other extensions. To ignore them would give a wrong answer.
_UNSUPPORTED = ("classification", "shared_memory_region")


@dataclass(slots=True)
class Inference:
    """What a request asks for."""

    id: str | None
    inputs: dict[str, Array]
    outputs: dict[str, bool]  # Each wanted output, and whether it goes back as binary data.
    timeout: float | None


def read_object(text: bytes | memoryview) -> dict[str, Any]:
    try:
        document = orjson.loads(text)
    except orjson.JSONDecodeError:
        try:  # Slower, but it knows NaN, Infinity, byte order marks and UTF-16.
            document = json.loads(bytes(text), parse_float=_finite)
            json.dumps(document, ensure_ascii=False).encode()  # `loads` lets lone surrogates in.
        except UnicodeEncodeError as error:
            raise InputError(f"the request {describe_surrogate(error)}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"the request is not valid JSON: {error}") from None
    if type(document) is not dict:
        raise InputError("the request must be a JSON object")
    return document


def optional(owner: Mapping[str, Any], key: str, kind: type[T]) -> T | None:
    value = owner.get(key)
    if value is None or type(value) is kind:
        return value
    raise InputError(f'"{key}" must be {_KINDS[kind]}')


def bytes_to_parse(body: bytes, json_length: str | None, signature: Signature) -> int:
    """How much of a body is read element by element. Binary numbers are used where they lie."""
    if json_length is None or any(spec.dtype.hasobject for spec in signature.inputs.values()):
        return len(body)
    return _json_end(json_length, len(body))


def read_inference(body: bytes, json_length: str | None, signature: Signature) -> Inference:
    """`json_length` is the Inference-Header-Content-Length header. Binary data follows there."""
    end = len(body) if json_length is None else _json_end(json_length, len(body))
    request = read_object(memoryview(body)[:end])
    parameters = _parameters(request)

    inputs: dict[str, Array] = {}
    binary = memoryview(body)[end:]
    _required(request, "inputs", list)
    for name, entry in _by_name(request, "input", signature.inputs).items():
        try:
            inputs[name], binary = _read_tensor(entry, signature.inputs[name], binary)
        except InputError as error:
            raise InputError(f'input "{name}": {error}') from None
    if len(binary):
        raise InputError(f"the body ends in {len(binary)} bytes that belong to no input")

    if sum(array.size for array in inputs.values() if array.dtype.hasobject) > _MOST_STRINGS:
        raise InputError(f"the request has more than {_MOST_STRINGS:,} strings. Split it")

    all_binary = bool(optional(parameters, "binary_data_output", bool))
    outputs = {}
    for name, entry in _by_name(request, "output", signature.outputs).items():
        is_binary = optional(_parameters(entry), "binary_data", bool)
        outputs[name] = all_binary if is_binary is None else is_binary

    microseconds = optional(parameters, "timeout", int) or 0
    if not 0 <= microseconds < 2**64:
        raise InputError('"timeout" must be a count of microseconds')
    return Inference(
        optional(request, "id", str),
        inputs,
        outputs or dict.fromkeys(signature.outputs, all_binary),
        microseconds / 1e6 or None,
    )


def as_tensors(
    inference: Inference, answer: Mapping[str, Any], map_keys: Mapping[str, Sequence[object]]
) -> dict[str, Array]:
    """The wanted outputs. A list of maps becomes a matrix, with a column for each key."""
    found = {name: answer[name] for name in inference.outputs}
    for name, output in found.items():
        if name in map_keys:
            values = chain.from_iterable(map(dict.values, output))
            found[name] = np.fromiter(values, np.float32).reshape(-1, len(map_keys[name]))
        elif not isinstance(output, np.ndarray):
            raise UnsupportedError(f'the protocol cannot carry "{name}", a sequence or a map')
    return found


def response_bytes(inference: Inference, answer: Mapping[str, Array]) -> int:
    """About how much memory the answer and its response take together."""
    total = len(inference.id or "")
    for name, is_binary in inference.outputs.items():
        total += answer[name].nbytes * (1 if is_binary else 4)
        total += 2 * tensors.characters_in(answer[name])
    return total


def write_inference(
    inference: Inference,
    model: str,
    version: str,
    answer: Mapping[str, Array],
    map_keys: Mapping[str, Sequence[object]],
) -> Iterator[tuple[Part, bool]]:
    """The response in parts that are each quick to make, and whether each is binary data."""
    yield _left_open({"model_name": model, "model_version": version}), False
    if inference.id is not None:
        yield b',"id":"', False
        for start in range(0, len(inference.id), tensors.PIECE_CHARACTERS):
            piece = inference.id[start : start + tensors.PIECE_CHARACTERS]
            yield orjson.dumps(piece)[1:-1], False
        yield b'"', False
    yield b',"outputs":[', False
    for place, (name, is_binary) in enumerate(inference.outputs.items()):
        array = answer[name]
        entry = {"name": name, "datatype": tensors.datatype_of(array.dtype), "shape": array.shape}
        yield b"," * (place > 0) + _left_open(entry), False
        parameters: dict[str, object] = (
            {"keys": json.dumps(map_keys[name])} if name in map_keys else {}
        )
        if is_binary:
            size = 0
            for block in tensors.to_binary(array):
                size += len(block)
                yield block, True
            parameters["binary_data_size"] = size
        else:
            yield b',"data":[', False
            for text in tensors.to_json(array):
                yield text, False
            yield b"]", False
        yield b',"parameters":%b}' % orjson.dumps(parameters) if parameters else b"}", False
    yield b"]}", False


def describe_tensor(spec: TensorSpec, keys: Sequence[object] | None = None) -> dict[str, object]:
    if keys is not None:
        spec = TensorSpec(spec.name, np.dtype(np.float32), (None, len(keys)))
    axes = (None,) if spec.shape is None else spec.shape
    shape = [axis if isinstance(axis, int) else -1 for axis in axes]
    return {"name": spec.name, "datatype": tensors.datatype_of(spec.dtype), "shape": shape}


def _left_open(fields: Mapping[str, object]) -> bytes:
    """A JSON object without its closing brace. orjson would refuse invalid Unicode in a name."""
    return json.dumps(fields, separators=(",", ":"))[:-1].encode()


def _read_tensor(
    entry: Mapping[str, Any], spec: TensorSpec, binary: memoryview
) -> tuple[Array, memoryview]:
    """One input, and what it leaves of the binary data."""
    datatype, wanted = _required(entry, "datatype", str), tensors.datatype_of(spec.dtype)
    if datatype != wanted:
        raise InputError(f'its datatype is "{datatype:.40}", but the model takes "{wanted}"')
    shape = _required(entry, "shape", list)
    if len(shape) > _MOST_AXES:
        raise InputError(f'"shape" has more than {_MOST_AXES} axes')
    for size in shape:
        if type(size) not in (int, float) or not 0 <= size <= LONGEST_AXIS or size % 1:
            raise InputError(f'"shape" must hold whole numbers from 0 to {LONGEST_AXIS}')
    shape = [int(size) for size in shape]

    size = optional(_parameters(entry), "binary_data_size", int)
    if (size is None) == ("data" not in entry):
        raise InputError('it needs either "data" or the parameter "binary_data_size"')
    if size is None:
        return tensors.from_json(entry["data"], shape, spec.dtype), binary
    if not 0 <= size <= len(binary):
        raise InputError(f'"binary_data_size" is {size}, but {len(binary)} bytes are left for it')
    return tensors.from_binary(binary[:size], shape, spec.dtype), binary[size:]


def _by_name(
    request: Mapping[str, Any], kind: str, known: Mapping[str, TensorSpec]
) -> dict[str, dict[str, Any]]:
    entries = {}
    for entry in optional(request, f"{kind}s", list) or ():
        if type(entry) is not dict:
            raise InputError(f'each of "{kind}s" must be an object')
        name = _required(entry, "name", str)
        if name not in known:
            raise InputError(unknown_name(kind, name[:200], known))
        if name in entries:
            raise InputError(f'{kind} "{name}" is named twice')
        entries[name] = entry
    return entries


def _parameters(owner: Mapping[str, Any]) -> dict[str, Any]:
    parameters = optional(owner, "parameters", dict) or {}
    for key in _UNSUPPORTED:
        if parameters.get(key):
            raise InputError(f'this server does not support the parameter "{key}"')
    return parameters


def _required(owner: Mapping[str, Any], key: str, kind: type[T]) -> T:
    value = optional(owner, key, kind)
    if value is None:
        raise InputError(f'"{key}" is missing')
    return value


def _json_end(header: str, body_length: int) -> int:
    if not (header.isdecimal() and len(header) < 20 and int(header) <= body_length):
        raise InputError(
            f'Inference-Header-Content-Length is "{header:.40}", '
            f"but must be a count of at most the body's {body_length} bytes"
        )
    return int(header)


def _finite(text: str) -> float:
    if abs(number := float(text)) == float("inf"):
        raise ValueError(f"{text:.40} is too large a number")
    return number
