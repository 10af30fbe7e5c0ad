"""The checksum of one block of an export's weights file, as `engine/checksum.py` defines it."""

import numpy as np

from onnxkiln.compiler.llvm.code import Code, Function
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.tensor.expr import INT64
from onnxkiln.engine.checksum import FACTOR, LANES


def functions(isa: Isa) -> list[tuple[str, Function]]:
    """`checksum(address, bytes)` takes a multiple of 32 bytes."""
    code = Code(isa, 2)
    words, length = Memory(code.parameters[0], np.dtype("uint32")), code.parameters[1]
    sums, sums_of_sums = code.variable(0, LANES), code.variable(0, LANES)
    with code.loop(length // 4, 0, LANES) as index:
        sums.set(sums.get() + words.load(index, LANES).to(INT64))
        sums_of_sums.set(sums_of_sums.get() + sums.get())
    folded = code.constant(0)
    for lane in range(LANES):
        folded = (folded * FACTOR + sums.get().lane(lane)) * FACTOR + sums_of_sums.get().lane(lane)
    return [("checksum", code.finish(folded))]
