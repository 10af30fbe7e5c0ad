"""The kernel for Fourier transforms, which computes in float64."""

from typing import NamedTuple

from onnxkiln.compiler.kernels.kernel import Kernel, KernelCode
from onnxkiln.compiler.llvm.code import Code
from onnxkiln.compiler.llvm.isa import Isa
from onnxkiln.compiler.llvm.memory import Memory
from onnxkiln.compiler.llvm.values import Number, Value
from onnxkiln.compiler.tensor.expr import FLOAT64
from onnxkiln.compiler.tensor.routines import Fourier


class _Complex(NamedTuple):
    real: Value
    imaginary: Value

    def times(self, other: "_Complex") -> "_Complex":
        (a, b), (c, d) = self, other
        return _Complex(a * c - b * d, a * d + b * c)

    def conjugate(self) -> "_Complex":
        return _Complex(self.real, -self.imaginary)


class _Signal(NamedTuple):
    """Complex numbers, with their real parts in one array and their imaginary parts in another."""

    real: Memory
    imaginary: Memory

    @classmethod
    def of(cls, memory: Memory, length: Value) -> "_Signal":
        return cls(memory, memory.at(length))

    def load(self, index: Number, lanes: int = 1) -> _Complex:
        return _Complex(*(part.load(index, lanes) for part in self))

    def store(self, index: Number, number: _Complex) -> None:
        for part, value in zip(self, number, strict=True):
            part.store(index, value)


def fourier_kernel(isa: Isa, fourier: Fourier) -> Kernel:
    """A unit is a worker with memory of its own, which transforms every `workers`-th signal."""
    code = KernelCode(isa)
    x, *tables = map(code.memory, fourier.sources)
    given, length, kept, padded = map(
        code.size, (fourier.given, fourier.length, fourier.kept, fourier.padded)
    )
    roots, chirp, response = map(_Signal.of, tables, (padded, length, padded))
    needs_chirp, zero = padded > length, code.constant(0, FLOAT64)
    workers = code.size(fourier.workers)
    with code.loop(code.end, code.first) as worker:
        work = code.memory(fourier, fourier.result_size).at(worker * padded * 4)
        first, second = (_Signal.of(work.at(padded * n), padded) for n in (0, 2))
        with code.loop(code.size(fourier.signals), worker, workers) as signal:
            numbers, parts = (
                x.at(signal * given * code.size(fourier.parts)),
                code.size(fourier.parts),
            )
            with code.loop(given.min(length)) as at:
                real, last = (numbers[at * parts + n].to(FLOAT64) for n in (0, parts - 1))
                first.store(at, _Complex(real, (parts > 1).select(last, zero)))
                with code.when(needs_chirp):
                    first.store(at, first.load(at).times(chirp.load(at)))
            with code.loop(padded, given.min(length)) as at:
                first.store(at, _Complex(zero, zero))
            spectrum, spare = _transform(code, first, second, roots, padded)
            result = _Signal.of(code.memory(fourier).at(signal * kept * 2), kept)
            with code.when(~needs_chirp), code.loop(kept) as at:
                result.store(at, spectrum.load(at))
            with code.when(needs_chirp):
                # Transforming the conjugate gives the conjugate of the inverse transform.
                with code.loop(padded) as at:
                    spectrum.store(at, spectrum.load(at).times(response.load(at)).conjugate())
                filtered, _ = _transform(code, spectrum, spare, roots, padded)
                with code.loop(kept) as at:
                    result.store(at, filtered.load(at).conjugate().times(chirp.load(at)))
    return code.kernel("fourier", fourier.workers, fourier.signals * fourier.padded * 40)


def _transform(
    code: Code, signal: _Signal, spare: _Signal, roots: _Signal, length: Value
) -> tuple[_Signal, _Signal]:
    """Stockham's radix-2 FFT, between two buffers. Gives the one with the result first."""
    places = [code.variable(each.real.address) for each in (signal, spare)]
    half, span, lanes = length // 2, code.variable(1), code.isa.lanes // 2

    def buffers() -> tuple[_Signal, _Signal]:
        first, second = (_Signal.of(Memory(place.get(), FLOAT64), length) for place in places)
        return first, second

    with code.repeat() as leave_if:
        step = span.get()
        leave_if(step >= length)
        source, target = buffers()
        for is_wide in code.cases(step >= lanes, (False, True)):
            width = lanes if is_wide else 1
            with code.loop(half, 0, width) as at:
                group = at & -step
                a, b = source.load(at, width), source.load(at + half, width)
                gap = _Complex(a.real - b.real, a.imaginary - b.imaginary)
                target.store(at + group, _Complex(a.real + b.real, a.imaginary + b.imaginary))
                target.store(at + group + step, gap.times(roots.load(group)))
        places[0].set(target.real.address)
        places[1].set(source.real.address)
        span.set(step * 2)
    return buffers()
