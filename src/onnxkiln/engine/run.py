"""One run as Python sees it: its request, and what Python does when its frame is suspended."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxkiln.base.errors import InputError
from onnxkiln.base.runner import Request
from onnxkiln.base.specs import Array, DType
from onnxkiln.engine.abi import ASK, RequestWord, Status
from onnxkiln.engine.header import Header, Message, Operand
from onnxkiln.engine.loaded import Loaded
from onnxkiln.engine.native import MACHINE_BYTES, Words, words_at
from onnxkiln.engine.objects import STRING, Codec
from onnxkiln.engine.plan import COUNTER, DETAIL, FAULT, LARGEST_SIZE, STATUS

# Outputs up to this size are made before the run, which then needs only one native call.
_MOST_EXPECTED_BYTES = 64 << 10
_NO_BUFFERS: Mapping[str, Array] = {}
_empty = np.empty  # Looking it up in NumPy takes a fifth as long as the call.


def describe_failure(header: Header, registers: Words | Array) -> str:
    """Why a frame has the status FAILED."""
    return next(
        _filled_in(failure.message, registers)
        for failure in header.failures
        if failure.instruction in (-1, registers[COUNTER]) and failure.fault <= registers[FAULT]
    )


def _filled_in(message: Message, registers: Words | Array) -> str:
    values = [*(registers[register] for register in message.registers), ""]
    return "".join(f"{piece}{value}" for piece, value in zip(message.pieces, values, strict=True))


class Run:
    """Raises InputError for objects that cannot be encoded."""

    stops_at_places = False

    def __init__(self, loaded: Loaded, request: Request) -> None:
        self._loaded, self._request, self._inputs = loaded, request, request.inputs
        self._entry = loaded.entries[request.in_place]
        self._codec = loaded.shared_codec
        if loaded.objects and (request.out or not self._codec):
            self._codec = Codec(loaded.objects, request.out or _NO_BUFFERS)
            self._inputs = self._codec.encode_inputs(request.inputs)

    def words(self, threads: int, budget: int) -> bytes:
        """The request for the runtime. It points into arrays that this object keeps."""
        request, entry, inputs = self._request, self._entry, self._inputs
        limit = LARGEST_SIZE if request.memory_limit is None else request.memory_limit
        words = [request.in_place, threads, budget, limit, self.stops_at_places]
        for name in entry.inputs:
            words.append(id(inputs[name]) if name in inputs else 0)
        outputs: dict[str, Array] = {}
        self._outputs = outputs
        if request.state:
            words[len(RequestWord) :] = request.state.request_words(words[len(RequestWord) :])
        elif request.out or not (expected := entry.expected):
            words += entry.all_asked
        else:
            for name, shape, dtype in expected:
                outputs[name] = array = _empty(shape, dtype)
                words.append(id(array))
        return entry.pack_request(*words)

    def answer(self) -> dict[str, Array]:
        outputs, names = self._outputs, self._request.outputs
        if codec := self._codec:
            names = self._entry.point.output_names if names is None else names
            return codec.decode_outputs(names, outputs)
        return outputs if names is None else {name: outputs[name] for name in names}

    def attach(self, frame: int) -> None:
        """Follow the frame that the runtime has started for this run."""
        if frame <= 0:
            raise InputError("there is no memory for another run")
        self.frame = frame
        self.registers: Words = words_at(frame)
        self._held: dict[int, Array] = {}  # What the run points into, by register.
        self._furthest = self._entry.point.start

    def share_done(self) -> float:
        """How far along the plan the run has come. A loop does not take it back."""
        point, self._furthest = self._entry.point, max(self._furthest, self.registers[COUNTER])
        return (self._furthest - point.start) / (point.end - point.start)

    def serve(self) -> bool:
        """Do what the frame waits for, if anything. Says whether the run is over."""
        match self.registers[STATUS]:
            case Status.RUNNING:
                pass
            case Status.DONE:
                self._end()
                return True
            case Status.OUTPUTS:
                self._make_outputs()
            case Status.HOST_CALL:
                self._call_numpy(self.registers[DETAIL])
            case _:
                raise InputError(self._failure())
        return False

    def _end(self) -> None:
        entry, made = self._entry, self._outputs
        self._outputs = {s.name: made[s.name] for s, _ in entry.outputs if s.name in made}
        arrays = self._outputs.items()
        is_small = sum(array.nbytes for _, array in arrays) <= _MOST_EXPECTED_BYTES
        is_usable = is_small and len(made) == len(entry.outputs) and not self.stops_at_places
        entry.expected = [(name, x.shape, x.dtype) for name, x in arrays] if is_usable else []

    def _failure(self) -> str:
        registers = self.registers
        if registers[STATUS] == Status.NO_MEMORY:
            return f"there is no memory for an arena of {registers[DETAIL]:,} bytes"
        if registers[STATUS] == Status.OVER_LIMIT:
            limit = self._request.memory_limit
            most = f"this machine has {MACHINE_BYTES:,}"
            if limit is not None and limit < MACHINE_BYTES:
                most = f"the limit is {limit:,}"
            return f"these inputs need at least {registers[DETAIL]:,} bytes of memory, and {most}"
        return describe_failure(self._loaded.header, registers)

    def _values(self, registers: Sequence[int]) -> tuple[int, ...]:
        return tuple(map(self.registers.__getitem__, registers))

    def _new_output(self, shape: Sequence[int], dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def _make_outputs(self) -> None:
        registers, here = self.registers, self.registers[COUNTER]
        buffers = self._codec.numeric_buffers if self._codec else self._request.out or _NO_BUFFERS
        for spec, dtype in self._entry.outputs:
            if spec.instruction != here or registers[spec.tensor] != ASK:
                continue
            name, shape = spec.name, self._values(spec.sizes)
            array = buffers.get(name)
            if array is None:
                try:
                    array = self._new_output(shape, dtype)
                except (MemoryError, OSError, ValueError):
                    raise InputError(f'there is no memory for output "{name}" {shape}') from None
            elif (array.shape, array.dtype) != (shape, dtype):
                raise InputError(
                    f'the buffer for output "{name}" is {array.dtype} of shape {array.shape}, '
                    f"but the output is {dtype} of shape {shape}"
                )
            self._outputs[name], registers[spec.tensor] = array, id(array)

    def _call_numpy(self, number: int) -> None:
        from onnxkiln.engine import host

        loaded, registers = self._loaded, self.registers
        call = loaded.header.host_calls[number]
        inputs = [None if given is None else self._view(given) for given in call.inputs]
        try:
            results: list[Any] = host.call(call.function, inputs, loaded.call_attributes[number])
        except (ArithmeticError, LookupError, MemoryError, ValueError) as error:
            raise InputError(str(error) + _filled_in(call.place, registers)) from error
        undefined = set(call.defines)
        for result, wanted in zip(results, call.results, strict=False):
            if self._codec and wanted.dtype == STRING:
                result = self._codec.encode(result)
            array = np.require(result, wanted.dtype, ["C", "O", "A"])
            for size, length in zip(wanted.sizes, array.shape, strict=False):
                if size in undefined:
                    undefined.remove(size)
                    registers[size] = length
            if array.shape != (shape := self._values(wanted.sizes)):
                problem = f"it gave shape {array.shape} where {shape} was expected"
                raise InputError(problem + _filled_in(call.place, registers))
            earlier = self._held.get(wanted.address)  # From the last turn of a loop.
            growth = array.nbytes - (0 if earlier is None else earlier.nbytes)
            if not loaded.runtime.count_memory(self.frame, growth):
                raise InputError(self._failure())
            self._held[wanted.address], registers[wanted.address] = array, id(array)

    def _view(self, operand: Operand) -> Array:
        shape, dtype = self._values(operand.sizes), operand.dtype
        if 0 in shape:
            return np.empty(shape, object if dtype == STRING else dtype)
        endless = (ctypes.c_char * 2**60).from_address(self.registers[operand.address])
        view: Array = np.ndarray(shape, dtype, memoryview(endless).toreadonly())
        return self._codec.decode(view) if self._codec and dtype == STRING else view
