"""The kernel that quantizes rows to 8 bits in blocks, for weights that are quantized so too."""

from onnxkiln.compiler.kernels.emitter import Emitter
from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.kernels.statement import Statement, cost
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.microkernels.blocks import UNROLLED
from onnxkiln.compiler.llvm.microkernels.tile import WORD
from onnxkiln.compiler.llvm.operators import across_each
from onnxkiln.compiler.llvm.values import Value
from onnxkiln.compiler.tensor.expr import FLOAT32, INT32, Op
from onnxkiln.compiler.tensor.operations import BlockFormat, QuantizedRows

# Keeps a block of zeros from dividing by zero.
_SMALLEST_PEAK = 1e-30


def quantize_kernel(isa: Isa, quantized: QuantizedRows, element: Statement) -> Kernel:
    """`element` loops over the rows and the depth, and its body is a plain value."""
    code, form, lanes = KernelCode(isa), quantized.form, isa.lanes
    (row, column), (rows, depth) = element.loops, element.extents
    blocks, vectors = code.size(quantized.shape[-2]), form.block // lanes
    record_words = form.level_words(quantized.levels) + 2
    # Blocks are taken `lanes` at a time, so that their maxima, or their sums, fill one vector.
    partial, inverses = Memory(code.scratch, INT32), Memory(code.scratch, FLOAT32).at(lanes**2)
    floats = inverses.at(lanes)

    def reduced(op: Op) -> Value:
        return across_each(op, [partial.load(block * lanes, lanes) for block in range(lanes)])

    with code.loop(code.end, code.first) as number:
        emitter = Emitter(code).nested({row: number})
        emitter.hoist(element.body, column)
        with code.loop(blocks, step=lanes) as first:
            count = (blocks - first).min(lanes)
            records = code.memory(quantized).at((number * blocks + first) * record_words)
            with code.loop(count) as block:
                # Compared as integers, magnitudes keep their order, and NaN is the greatest.
                peak = code.constant(_SMALLEST_PEAK, FLOAT32).bits_as(INT32)
                values = floats.at(block * form.block)
                with code.loop(vectors) as vector:
                    inner = emitter.vectors(column, lanes, (first + block) * vectors + vector)
                    values.store(vector * lanes, inner.run(element.body).spread(lanes))
                if quantized.rotated:
                    rotate(values, form.block)
                for start in range(0, form.block, lanes):
                    peak = peak.max(abs(values.load(start, lanes)).bits_as(INT32))
                partial.store(block * lanes, peak)
            peaks = reduced(Op.MAX).bits_as(FLOAT32)
            inverses.store(0, 127 / peaks)
            with code.loop(count) as block:
                record = Memory(records.at(block * record_words).address, quantized.levels)
                total = _round(form, floats.at(block * form.block), inverses[block], record)
                partial.store(block * lanes, total)
            offsets = reduced(Op.ADD) * -form.middle
            partial.store(0, (peaks * (1 / 127)).bits_as(INT32))
            partial.store(lanes, offsets)
            with code.loop(count) as block:
                tail = records.at(block * record_words + (record_words - 2))
                tail[0], tail[1] = partial[block], partial[block + lanes]
    each_element, each_row = cost(element.body, column)
    return code.kernel("quantize", rows, rows * (depth * (each_element + 10) + each_row) // 16)


def rotate(floats: Memory, count: int) -> None:
    """The fast Walsh-Hadamard transform, in place."""
    code, lanes = floats.address.code, floats.address.code.isa.lanes
    vectors = [floats.load(first, lanes) for first in range(0, count, lanes)]
    for bit in (1 << power for power in range(lanes.bit_length() - 1)):
        signs = code.numbers([-1 if lane & bit else 1 for lane in range(lanes)], FLOAT32)
        partners = [lane ^ bit for lane in range(lanes)]
        vectors = [vector.fma(signs, vector.shuffle(vector, partners)) for vector in vectors]
    for bit in (1 << power for power in range(len(vectors).bit_length() - 1)):
        vectors = [
            vectors[n ^ bit] - vector if n & bit else vectors[n ^ bit] + vector
            for n, vector in enumerate(vectors)
        ]
    for number, vector in enumerate(vectors):
        floats.store(number * lanes, vector)


def _round(form: BlockFormat, floats: Memory, inverse: Value, levels: Memory) -> Value:
    """Write the levels of one block. The lanes of the result add up to their sum."""
    code, lanes = inverse.code, inverse.code.isa.lanes
    span = max(lanes, form.per_word)
    # Shifting and masking a word of weights leaves one weight in each byte, or in each half.
    # Their activations are stored together.
    together = WORD // levels.dtype.itemsize
    places = form.per_word // together
    order = [
        word + member * places + place
        for word in range(0, span, form.per_word)
        for place in range(places)
        for member in range(together)
    ]
    total = code.variable(code.constant(0, INT32), lanes)
    for part in code.turns(form.block, UNROLLED):
        for first in range(0, min(form.block, UNROLLED), span):
            whole = (floats.load(part + first, span) * inverse).intrinsic("rint").to(INT32)
            for lane in range(0, span, lanes):
                total.set(total.get() + whole.shuffle(whole, range(lane, lane + lanes)))
            narrow = whole.to(levels.dtype)
            levels.store(part + first, narrow.shuffle(narrow, order))
    return total.get()
