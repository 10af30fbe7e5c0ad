"""Calls an exported library through its C interface, as a program in any language would."""

import ctypes
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from onnxkiln.base.errors import KilnError
from onnxkiln.base.options import dtype_named
from onnxkiln.base.specs import Array
from onnxkiln.engine.header import ONNX_TYPES

_NAMES = {number: name for name, number in ONNX_TYPES.items()}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("dtype", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("data", ctypes.c_void_p),
    )

    def copy(self) -> Array:
        dtype, shape = dtype_named(_NAMES[self.dtype]), self.shape[: self.rank]
        if dtype.hasobject:
            texts = (ctypes.c_char_p * math.prod(shape)).from_address(self.data)
            return np.array([(text or b"").decode() for text in texts], dtype).reshape(shape)
        data = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(self.data)
        return np.ndarray(shape, dtype, memoryview(data)).copy()


class Spec(ctypes.Structure):
    _fields_ = (
        *Tensor._fields_[:-1],
        ("axis_names", ctypes.POINTER(ctypes.c_char_p)),
        ("optional", ctypes.c_int32),
        ("is_state", ctypes.c_int32),
        ("keys", ctypes.POINTER(Tensor)),
    )


class CallFailed(KilnError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def _pointers(texts: Array) -> ctypes.c_void_p:
    """An array of C strings, which lives as long as the result does."""
    encoded = [text.encode() for text in texts.ravel().tolist()]
    return ctypes.cast((ctypes.c_char_p * len(encoded))(*encoded), ctypes.c_void_p)


def tensors_of(arrays: Mapping[str, Array]) -> "ctypes.Array[Tensor]":
    """The tensors point into the arrays, which must be contiguous and outlive them."""
    tensors = [
        Tensor(
            name.encode(),
            ONNX_TYPES[array.dtype.name],
            array.ndim,
            (ctypes.c_int64 * array.ndim)(*array.shape),
            _pointers(array) if array.dtype.hasobject else array.ctypes.data,
        )
        for name, array in arrays.items()
    ]
    return (Tensor * len(tensors))(*tensors)


class ExportedModel:
    def __init__(self, library: Path, weights: Path, threads: int = 0) -> None:
        self.c = ctypes.CDLL(str(library.absolute()))
        self.c.kiln_error.restype = self.c.kiln_cpu.restype = ctypes.c_char_p
        self.c.kiln_outputs.restype = ctypes.POINTER(Tensor)
        self.c.kiln_output_specs.restype = ctypes.POINTER(Spec)
        self.handle = ctypes.c_void_p()
        self.call("kiln_open", os.fsencode(weights), threads, ctypes.byref(self.handle))
        self.cpu: str = self.c.kiln_cpu(self.handle).decode()

    def call(self, function: str, *arguments: Any) -> None:
        if status := self.c[function](*arguments):
            raise CallFailed(status, self.c.kiln_error().decode(errors="replace"))

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self.answer("kiln_run_cancellable", self.handle, inputs)

    def run_as_source(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """As `run`, but with a list of maps wherever the source model gives one."""
        outputs: dict[str, Any] = self.run(inputs)
        specs = self.c.kiln_output_specs(self.handle, None)
        for (name, matrix), spec in zip(outputs.items(), specs[: len(outputs)], strict=True):
            if spec.keys:
                keys = spec.keys.contents.copy().tolist()
                outputs[name] = [dict(zip(keys, row, strict=True)) for row in matrix.tolist()]
        return outputs

    def answer(
        self, function: str, handle: ctypes.c_void_p, inputs: Mapping[str, Array]
    ) -> dict[str, Array]:
        """Run a model or a stream, and copy the outputs."""
        arrays = {name: np.require(array, None, ["C", "A"]) for name, array in inputs.items()}
        result, count = ctypes.c_void_p(), ctypes.c_int32()
        self.call(function, handle, tensors_of(arrays), len(arrays), None, ctypes.byref(result))
        try:
            outputs = self.c.kiln_outputs(result, ctypes.byref(count))
            return {output.name.decode(): output.copy() for output in outputs[: count.value]}
        finally:
            self.c.kiln_release(result)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.c.kiln_close(self.handle)
