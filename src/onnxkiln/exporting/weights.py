"""The weights file: each distinct weight once, between two stamps that tie it to its library.

The library holds a checksum of each block of the file, and knows which blocks each build reads.
"""

import math
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from onnxkiln.base.options import dtype_named
from onnxkiln.engine import plan
from onnxkiln.engine.checksum import checksum
from onnxkiln.engine.header import Header, PlanInput
from onnxkiln.engine.image import Image, ImageWriter
from onnxkiln.engine.records import replaced

MAGIC = b"onnxkiln weights"
BLOCK_BYTES = 256 << 10  # It stays in the L2 cache from being read until it is summed.
_SMALL_BYTES = BLOCK_BYTES // 8


class Relocated(NamedTuple):
    """An image's header, changed to find its weights in the file."""

    header: Header
    blocks: set[int]  # Those that hold its weights, and the first.


class WeightsFile:
    """Builds for different CPUs share the weights that they pack alike."""

    def __init__(self, file: BinaryIO) -> None:
        file.write(bytes(plan.ALIGNMENT))
        self._file, self._writer = file, ImageWriter(file)
        self._digest = xxhash.xxh3_128()

    @property
    def size(self) -> int:
        return self._writer.weight_bytes + 2 * plan.ALIGNMENT

    def add(self, image: Image) -> Relocated:
        header = image.header
        for part in (image.weights.data, image.encoded_header):
            self._digest.update(part)

        blocks = {0}

        def move(offset: int, length: int) -> int:
            start = plan.ALIGNMENT + self._writer.add_weight(
                image.weights[offset : offset + length]
            )
            blocks.update(range(start // BLOCK_BYTES, (start + length) // BLOCK_BYTES + 1))
            return start

        def with_default_moved(spec: PlanInput) -> PlanInput:
            if not (default := spec.fallback):
                return spec
            length = math.prod(default.shape) * dtype_named(spec.dtype).itemsize
            return replaced(spec, fallback=replaced(default, offset=move(default.offset, length)))

        table, registers = np.array(header.table.cast("i")), header.registers.cast("q").tolist()
        instructions = table[: header.instruction_count * plan.WORDS].reshape(-1, plan.WORDS)
        ops, bases = instructions[:, 0], instructions[:, 2]
        places = np.flatnonzero((ops == plan.Opcode.PLACE) & (bases == plan.WEIGHTS))
        # Builds share small weights, such as biases. Lying between one build's matrices, each
        # would make the other builds keep a whole block of those, so they all come first.
        for at in sorted(places, key=lambda at: registers[instructions[at, 4]] > _SMALL_BYTES):
            offset, length = instructions[at, 3:5].tolist()
            instructions[at, 3] = len(registers)  # The old offset may serve as another constant.
            registers.append(move(registers[offset], registers[length]))
        entry_points = tuple(
            replaced(entry, inputs=tuple(map(with_default_moved, entry.inputs)))
            for entry in header.entry_points
        )
        changes = {"table": table.data, "registers": np.array(registers, np.int64).data}
        return Relocated(replaced(header, entry_points=entry_points, **changes), blocks)

    def finish(self, settings: str) -> bytes:
        """Write the stamp at both ends, and return it. It differs if an image or `settings` do."""
        self._digest.update(settings.encode())
        stamp = (MAGIC + self._digest.digest()).ljust(plan.ALIGNMENT, b"\0")
        self._file.write(stamp)
        self._file.seek(0)
        self._file.write(stamp)
        return stamp

    def checksums(self) -> list[int]:
        """Read the finished file back, and return the checksum of each block."""
        self._file.seek(0)
        return [checksum(block) for block in iter(lambda: self._file.read(BLOCK_BYTES), b"")]
