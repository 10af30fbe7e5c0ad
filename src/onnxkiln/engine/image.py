"""The file that a compiled model is: weights, then code and plan, then a table of contents.

weights    each on a multiple of 64 bytes, to be used where they are mapped
sections   the plan's table, a frame's first values, the notes, the walker and the kernels
header     JSON: the model's interface, its host calls, and the length of each section
footer     the magic word, where the sections and the header start, and their checksum
"""

import functools
import json
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import Array
from onnxkiln.engine import plan
from onnxkiln.engine.memory import Executable, Linked
from onnxkiln.engine.objects import Objects

_MAGIC = b"kilnprog"
_FOOTER = struct.Struct("<8sQQQ")


class ImageWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.weight_bytes = 0
        self._offsets: dict[bytes, int] = {}

    def add_weight(self, array: Array) -> int:
        """Store an array, once however often it is given, and return its offset."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        digest = xxhash.xxh3_128_digest(data)
        if digest not in self._offsets:
            self._offsets[digest] = self.weight_bytes
            padding = bytes(-len(data) % plan.ALIGNMENT)
            self._file.writelines([data, padding])
            self.weight_bytes += len(data) + len(padding)
        return self._offsets[digest]

    def finish(
        self,
        header: Mapping[str, Any],
        notes: Mapping[int, Any],
        table: bytes,
        registers: bytes,
        walker: Linked,
        kernels: Linked,
    ) -> None:
        sections = [table, registers, json.dumps(notes).encode(), walker.code, kernels.code]
        contents = {"lengths": [*map(len, sections)], "symbols": [walker[1:], kernels[1:]]}
        body = b"".join(sections)
        checked = body + json.dumps({**header, **contents}).encode()
        starts = self.weight_bytes, self.weight_bytes + len(body)
        footer = _FOOTER.pack(_MAGIC, *starts, xxhash.xxh3_64_intdigest(checked))
        self._file.writelines([checked, footer])


class Image:
    """The parts of an image, as views of its memory."""

    def __init__(self, memory: memoryview) -> None:
        end = max(len(memory) - _FOOTER.size, 0)
        magic, start, header_start, checksum = _FOOTER.unpack(bytes(memory[end:]).ljust(32))
        if magic != _MAGIC or xxhash.xxh3_64_intdigest(memory[start:end]) != checksum:
            raise ModelError("the compiled model is damaged: its code fails its checksum")
        try:
            self.header: dict[str, Any] = json.loads(bytes(memory[header_start:end]))
        except ValueError:
            raise ModelError("the compiled model is damaged: its header is misplaced") from None
        self.weights = np.frombuffer(memory, np.uint8, start)
        sections = []
        for length in self.header["lengths"]:
            sections.append(memory[start : start + length])
            start += length
        self.table, self.registers, self._notes, *code = sections
        pairs = zip(code, self.header["symbols"], strict=True)
        self.walker, self.kernels = (Linked(section, *symbols) for section, symbols in pairs)

    @functools.cached_property
    def notes(self) -> dict[str, Any]:
        """What there is to say about instructions. Only failures and profiles read it."""
        return dict(json.loads(bytes(self._notes)))


class EntryPoint(NamedTuple):
    inputs: list[str]
    outputs: list[str]
    start: int  # Its first instruction, and the one after its last.
    end: int
    first_register: int  # Where the arrays of its inputs go.


class Loaded:
    """An image whose code can run: what all the frames of one model share."""

    def __init__(self, image: Image, suspend_at_places: bool) -> None:
        header = self.header = image.header
        self.image, self.host_calls = image, header["host_calls"]
        # The ordinary one and, for a decoder, the one that appends in place.
        self.entry_points = [
            EntryPoint(
                [spec["name"] for spec in entry["inputs"]],
                *(entry[field] for field in EntryPoint._fields[1:]),
            )
            for entry in (header, header.get("stream"))
            if entry
        ]
        self.defaults: dict[str, Array] = {
            spec["name"]: np.ndarray(default[1], spec["dtype"], image.weights, default[0])
            for spec in header["inputs"]
            if (default := spec["default"])
        }
        self.objects = Objects(header) if header.get("objects") else None
        self.table = image.table.cast("i")
        self._walked = np.array(self.table)
        if suspend_at_places:
            ops = self._walked[: header["instructions"] * plan.WORDS : plan.WORDS]
            ops[ops == plan.Op.PLACE] = plan.Op.HOST_CALL
        self.table_address = self._walked.ctypes.data
        self.registers = memoryview(bytearray(image.registers)).cast("q")
        self.registers[plan.WEIGHTS] = image.weights.ctypes.data
        self._code = Executable(image.kernels)
        for name, register in header["kernels"].items():
            self.registers[register] = self._code.addresses[name]

    @functools.cached_property
    def can_rerun(self) -> bool:
        """Whether the host does nothing for a run but make outputs whose shapes it can foresee."""
        calls = self.host_calls
        return len(calls) == 2 and bool(calls[0].get("foreseen")) and not self.defaults

    @functools.cached_property
    def table_without_outputs(self) -> Array:
        """The plan, with an instruction that does nothing in place of the call for its outputs."""
        table = np.array(self.table)
        instructions = table[: self.header["instructions"] * plan.WORDS].reshape(-1, plan.WORDS)
        call = np.flatnonzero(instructions[:, 0] == plan.Op.HOST_CALL)[0]
        instructions[call, :3] = plan.Op.MOVE, plan.FAULT, plan.FAULT
        return table
