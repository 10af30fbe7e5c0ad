"""The file that a compiled model is.

weights    each on a multiple of 64 bytes, to be used where they are mapped
header     the records of `header.py`, with the plan and the code
footer     the magic word, where the header starts, and its checksum
"""

import struct
import threading
from collections.abc import Callable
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
        self._file, self._start = file, file.tell()
        self.weight_bytes = 0
        self._offsets: dict[bytes, int] = {}
        # For each weight that only has its place yet, a function that loads and writes it.
        self.deferred: list[Callable[[], None]] = []
        self._writing = threading.Lock()

    def add_weight(self, array: Array) -> int:
        """Store an array, once however often it is given, and return its offset."""
        data = _bytes_of(array)
        digest = xxhash.xxh3_128_digest(data)
        if digest not in self._offsets:
            self._offsets[digest] = self._reserve(len(data))
            self._write(self._offsets[digest], data)
        return self._offsets[digest]

    def defer_weight(self, nbytes: int, load: Callable[[], Array]) -> int:
        """Return the offset of a weight that is slow to load. Any threads may run `deferred`."""
        offset = self._reserve(nbytes)
        self.deferred.append(lambda: self._write(offset, _bytes_of(load())))
        return offset

    def finish(self, header: Header) -> None:
        encoded = encode(header)
        footer = _FOOTER.pack(_MAGIC, self.weight_bytes, xxhash.xxh3_64_intdigest(encoded))
        self._file.seek(self._start + self.weight_bytes)
        self._file.writelines([encoded, footer])

    def _reserve(self, nbytes: int) -> int:
        offset = self.weight_bytes
        self.weight_bytes += nbytes + -nbytes % plan.ALIGNMENT
        return offset

    def _write(self, offset: int, data: memoryview) -> None:
        with self._writing:
            self._file.seek(self._start + offset)
            self._file.writelines([data, bytes(-len(data) % plan.ALIGNMENT)])


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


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
