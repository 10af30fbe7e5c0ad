"""The file that a compiled model is.

weights    each on a multiple of 64 bytes, to be used where they are mapped
header     the records of `header.py`, with the plan and the code
footer     the magic word, where the header starts, and its checksum
"""

import struct
from typing import BinaryIO

import numpy as np
import xxhash

from onnxkiln.base.errors import ModelError
from onnxkiln.base.specs import Array
from onnxkiln.engine import plan
from onnxkiln.engine.header import Header
from onnxkiln.engine.records import encode

_MAGIC = b"kilnprog"
_FOOTER = struct.Struct("<8sQQ")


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

    def finish(self, header: Header) -> None:
        encoded = encode(header)
        footer = _FOOTER.pack(_MAGIC, self.weight_bytes, xxhash.xxh3_64_intdigest(encoded))
        self._file.writelines([encoded, footer])


class Image:
    """The parts of an image, as views of its memory."""

    def __init__(self, memory: memoryview) -> None:
        end = max(len(memory) - _FOOTER.size, 0)
        magic, start, checksum = _FOOTER.unpack(bytes(memory[end:]).ljust(_FOOTER.size))
        if magic != _MAGIC or xxhash.xxh3_64_intdigest(memory[start:end]) != checksum:
            raise ModelError("the compiled model is damaged: its code fails its checksum")
        self.weights = np.frombuffer(memory, np.uint8, start)
        self.encoded_header = memory[start:end]
        self.header = Header.read(self.encoded_header)
        self.header_address: int = np.frombuffer(self.encoded_header, np.uint8).ctypes.data
