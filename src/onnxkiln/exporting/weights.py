"""The weights file: each distinct weight once, between two stamps that tie it to its library."""

from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from onnxkiln.base.options import dtype_named
from onnxkiln.base.specs import Array
from onnxkiln.engine import plan
from onnxkiln.engine.image import Image, ImageWriter

_MAGIC = b"onnxkiln weights"


class Relocated(NamedTuple):
    """An image's plan, changed to find its weights in the file."""

    table: Array
    registers: list[int]
    defaults: dict[str, tuple[int, list[int]]]  # The offset and shape of each optional input.


class WeightsFile:
    """Builds for different CPUs share the weights that they pack alike."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._writer = file, ImageWriter(file)
        self._digest = xxhash.xxh3_128()
        file.write(bytes(plan.ALIGNMENT))

    @property
    def size(self) -> int:
        return self._writer.weight_bytes + 2 * plan.ALIGNMENT

    def add(self, image: Image) -> Relocated:
        for part in (image.weights.data, image.table, image.registers, image.kernels.code):
            self._digest.update(part)

        def move(offset: int, length: int) -> int:
            return plan.ALIGNMENT + self._writer.add_weight(image.weights[offset : offset + length])

        table, registers = np.array(image.table.cast("i")), image.registers.cast("q").tolist()
        for instruction in plan_instructions(table, image):
            op, _, base, offset, length, _ = instruction.tolist()
            if op == plan.Op.PLACE and base == plan.WEIGHTS:
                instruction[3] = len(registers)  # The old offset may serve as another constant.
                registers.append(move(registers[offset], registers[length]))
        defaults = {}
        for spec in image.header["inputs"]:
            if spec["default"]:
                offset, shape = spec["default"]
                length = int(np.prod(shape)) * dtype_named(spec["dtype"]).itemsize
                defaults[spec["name"]] = move(offset, length), shape
        return Relocated(table, registers, defaults)

    def finish(self) -> bytes:
        """Write the stamp at both ends, and return it."""
        stamp = (_MAGIC + self._digest.digest()).ljust(plan.ALIGNMENT, b"\0")
        self._file.write(stamp)
        self._file.seek(0)
        self._file.write(stamp)
        return stamp


def plan_instructions(table: Array, image: Image) -> Array:
    """A view of the table with a row for each instruction."""
    return table[: image.header["instructions"] * plan.WORDS].reshape(-1, plan.WORDS)
