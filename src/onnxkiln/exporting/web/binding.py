"""Runs an exported module in wasmtime, so that it can be checked with no browser or Node.

This is a host like the one in JavaScript, but with one thread, no streams and no splitting of rows.
"""

import collections
import ctypes
import functools
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import wasmtime
from wasmtime import _ffi

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.options import dtype_named
from onnxkiln.base.specs import Array
from onnxkiln.engine import abi, plan
from onnxkiln.engine.abi import Host, Status
from onnxkiln.engine.header import Header, PlanOutput
from onnxkiln.engine.host import random
from onnxkiln.engine.objects import STRING, Codec, Objects
from onnxkiln.engine.run import describe_failure
from onnxkiln.exporting.web.module import MEMORY_BYTES, custom_section

_PAGE = 64 << 10
_FIRST_PAGES = 64


@functools.cache
def _engine() -> wasmtime.Engine:
    config = wasmtime.Config()
    config.wasm_threads = config.shared_memory = config.wasm_relaxed_simd = True
    return wasmtime.Engine(config)


class _SharedMemory(wasmtime.SharedMemory):
    def _as_extern(self) -> Any:
        """wasmtime's own method passes a pointer to the pointer."""
        value = _ffi.wasmtime_extern_union(sharedmemory=self.ptr())
        return _ffi.wasmtime_extern_t(_ffi.WASMTIME_EXTERN_SHAREDMEMORY, value)


class _Heap:
    """The module's memory. What is freed serves the next allocation of the same size."""

    def __init__(self) -> None:
        limits = wasmtime.Limits(_FIRST_PAGES, MEMORY_BYTES // _PAGE)
        self.memory = _SharedMemory(_engine(), wasmtime.MemoryType(limits, shared=True))
        start = ctypes.addressof(self.memory.data_ptr().contents)  # A shared memory never moves.
        whole = memoryview((ctypes.c_char * MEMORY_BYTES).from_address(start))
        self.bytes: Array = np.frombuffer(whole, np.uint8)
        self._end = _FIRST_PAGES * _PAGE
        self._lengths: dict[int, int] = {}
        self._freed = collections.defaultdict[int, list[int]](list)

    def allocate(self, length: int) -> int:
        length += plan.ALIGNMENT - length % plan.ALIGNMENT
        if self._freed[length]:
            return self._freed[length].pop()
        if self._end + length > MEMORY_BYTES:
            return 0
        address, self._end = self._end, self._end + length
        self.memory.grow(math.ceil((self._end - self.memory.data_len()) / _PAGE))
        self._lengths[address] = length
        return address

    def free(self, address: int) -> None:
        self._freed[self._lengths[address]].append(address)

    def words(self, address: int) -> Array:
        return self.bytes[address:].view(np.int64)


class WebModel:
    def __init__(self, code: bytes, weights: Path) -> None:
        heap, self._store = _Heap(), wasmtime.Store(_engine())
        self._heap, self._held = heap, list[int]()
        self._instance = _instantiate(self._store, wasmtime.Module(_engine(), code), heap)
        stored, stamp = custom_section(code, "header"), custom_section(code, "stamp")
        self._header = header = Header.read(memoryview(stored))
        self._entry = header.entry_points[0]
        self._objects = header.objects and Objects(header.objects, self._entry)
        self._draws = collections.defaultdict[int, dict[str, Any]](dict)

        place = self._allocate(length := weights.stat().st_size)
        with weights.open("rb") as file:
            file.readinto(heap.bytes[place : place + length].data)
        if heap.bytes[place : place + len(stamp)].tobytes() != stamp:
            raise KilnError(f"{weights} is not the weights file of this module")
        self._host, address = self._copy(bytes(8 * abi.HOST_WORDS)), self._copy(stored)
        self._call("fill_host", self._host, address)
        heap.words(self._host)[Host.MEMORY] = MEMORY_BYTES
        self._model = self._call("open_model", self._host, address, place, 0)

    def _call(self, function: str, *arguments: int) -> Any:
        exported: Any = self._instance.exports(self._store)[function]
        return exported(self._store, *arguments)

    def _allocate(self, length: int) -> int:
        if not (address := self._heap.allocate(length)):
            raise InputError(f"there is no memory for {length:,} more bytes in WebAssembly's 4 GiB")
        self._held.append(address)
        return address

    def _copy(self, data: bytes) -> int:
        address = self._allocate(len(data))
        self._heap.bytes[address : address + len(data)] = np.frombuffer(data, np.uint8)
        return address

    def _copy_words(self, words: Sequence[int]) -> int:
        return self._copy(struct.pack(f"<{len(words)}q", *words))

    def _tensor(self, array: Array) -> int:
        words = [0] * abi.TENSOR_WORDS
        words[abi.TENSOR_DATA] = self._copy(array.tobytes())
        words[abi.TENSOR_SHAPE] = self._copy_words(array.shape)
        return self._copy_words(words)

    def run_as_source(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        """The inputs must have the model's types and ranks."""
        entry, self._held = self._entry, []
        codec = self._objects and Codec(self._objects, {})
        arrays = codec.encode_inputs(inputs) if codec else inputs
        request = [0] * len(abi.RequestWord)
        request[abi.RequestWord.MEMORY_LIMIT] = MEMORY_BYTES
        tensors = [self._tensor(arrays[x.name]) if x.name in arrays else 0 for x in entry.inputs]
        request += tensors
        frame = self._call(
            "start", self._model, self._copy_words(request + [0] * len(entry.outputs))
        )
        if not frame:
            raise InputError("there is no memory for a run in WebAssembly's 4 GiB")
        try:
            registers = self._walk_to_the_end(frame)
            for number, spec in enumerate(entry.outputs) if self._header.padding else ():
                hidden = self._copy_words(tensors), number, int(registers[spec.tensor])
                self._call("zero_hidden", self._model, *hidden)
            outputs = {spec.name: self._output(spec, registers) for spec in entry.outputs}
        finally:
            self._call("finish", frame)
            for address in self._held:
                self._heap.free(address)
        return codec.decode_outputs(entry.output_names, outputs) if codec else outputs

    def _walk_to_the_end(self, frame: int) -> Array:
        registers = self._heap.words(frame)
        while registers[plan.STATUS] != Status.DONE:
            self._call("walk", frame + 8 * plan.ALONE, 1, 1, plan.LARGEST_SIZE)
            if registers[plan.STATUS] == Status.HOST_CALL:
                call = self._header.host_calls[number := int(registers[plan.DETAIL])]
                seed = float(np.int64(call.seed).view(np.float64)) if call.has_seed else None
                key = random.key(seed=seed, state=self._draws[number])
                registers[call.results[0].address] = self._tensor(key)
            elif registers[plan.STATUS] == Status.FAILED:
                raise InputError(describe_failure(self._header, registers))
            elif registers[plan.STATUS] > Status.FAILED:
                raise InputError("these inputs need more memory than WebAssembly's 4 GiB")
        return registers

    def _output(self, spec: PlanOutput, registers: Array) -> Array:
        start = self._heap.words(registers[spec.tensor])[abi.TENSOR_DATA]
        dtype = STRING if spec.dtype == STRING else dtype_named(spec.dtype)
        return np.ndarray(registers[[*spec.sizes]], dtype, self._heap.bytes, start).copy()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._store.close()
        self._heap.memory.close()


def _instantiate(store: wasmtime.Store, module: wasmtime.Module, heap: _Heap) -> wasmtime.Instance:
    provided: dict[str, Callable[..., object]] = {"allocate": heap.allocate, "free": heap.free}
    imports: list[Any] = []
    for wanted in module.imports:
        name, kind = str(wanted.name), wanted.type
        if not isinstance(kind, wasmtime.FuncType):
            imports.append(heap.memory)
        elif wanted.module == "Math":
            imports.append(wasmtime.Func(store, kind, functools.partial(_maths, name)))
        else:  # With one thread, nothing calls the other functions.
            imports.append(wasmtime.Func(store, kind, provided.get(name, _unreachable)))
    return wasmtime.Instance(store, module, imports)


def _unreachable(*_: int) -> None:
    raise KilnError("the module asked for a thread in a run on one")


def _maths(name: str, *operands: float) -> float:
    """A function of JavaScript's `Math`, which gives NaN and infinities where Python's raises."""
    name = "power" if name == "pow" else f"arc{name[1:]}" if name.startswith("a") else name
    with np.errstate(all="ignore"):
        return float(getattr(np, name)(*operands))
