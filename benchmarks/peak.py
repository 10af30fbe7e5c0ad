"""How close two transformers come to the peak rate of multiply-adds, and how fast memory reads."""

import ctypes
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import llvmlite.binding as llvm

from benchmarks import contest
from benchmarks.contest import THREADS
from benchmarks.figures import Figure
from benchmarks.suite import ROWS
from onnxkiln.base.cpu import resolve_cpu
from onnxkiln.base.runner import Request
from onnxkiln.base.system import address_of, private_pages
from onnxkiln.compiler.llvm.isa import isa_for
from onnxkiln.runtime.session import executor_of
from onnxkiln.tools.bench.rounds import alternate

# Independent sums: enough to cover 2 to 4 pipes of latency 4, and few enough for the registers.
CHAINS_BY_REGISTERS = {16: 12, 32: 24}
ITERATIONS = 5_000_000  # About 15 ms, beside which waking a thread costs nothing.
STREAMS = 4  # A core reads memory fastest from a few places at once.


def measure(key: str, quick: bool) -> list[Figure]:
    """A key is that of a row, with "@" and a CPU if the code is to be for a lesser one."""
    name, _, cpu = key.partition("@")
    row, lanes = ROWS[name], isa_for(resolve_cpu(cpu)).lanes
    title, inputs = f"{row.title}, {32 * lanes}-bit vectors", row.inputs()
    loop, loop_flops = compile_fma_loop(lanes)
    with contest.load(row.model, cpu=cpu or None) as session, ThreadPoolExecutor(THREADS) as pool:
        with executor_of(session).handle as model:  # Work that is skipped must not count.
            flops = sum(step.flops for step in model.runner.profile(Request(inputs), THREADS))
        calls = {
            "model": partial(session.run, inputs),
            "peak": lambda: list(pool.map(loop, [ITERATIONS] * THREADS)),
        }
        times = alternate(calls, contest.rounds(quick))
    peaks = [THREADS * loop_flops / seconds / 1e9 for seconds in times["peak"]]
    rates = [flops / seconds / 1e9 for seconds in times["model"]]
    shares = [100 * rate / peak for rate, peak in zip(rates, peaks, strict=True)]
    return [
        Figure.of(title, "onnxkiln", rates, "GFLOP/s"),
        Figure.of(title, "FMA peak", peaks, "GFLOP/s"),
        Figure.of(title, "share of the peak", shares, "%", "at least 80"),
    ]


def compile_fma_loop(lanes: int) -> tuple[Callable[[int], float], int]:
    """A loop of nothing but multiply-adds, and its operations a call."""
    chains = CHAINS_BY_REGISTERS[16 if lanes == 8 else 32]
    loop = _compiled(_loop_text(lanes, chains), ctypes.c_int64)
    return loop, 2 * lanes * chains * ITERATIONS


@contextmanager
def memory_reader(size: int, threads: int) -> Iterator[Callable[[], float]]:
    """A function that gives the least time in which `threads` read `size` bytes of huge pages."""
    read = _compiled(_reading_text(), ctypes.c_int64, ctypes.c_int64)
    pages = private_pages(size, huge=True)
    ctypes.memset(address_of(pages), 0, size)
    part = size // (threads * STREAMS) // 64 * 64
    starts = [address_of(pages) + thread * STREAMS * part for thread in range(threads)]

    def seconds() -> float:
        start = time.perf_counter()
        list(pool.map(read, starts, [part] * threads))
        return time.perf_counter() - start

    with ThreadPoolExecutor(threads) as pool:
        yield lambda: min(seconds() for _ in range(10))


def _compiled(text: str, *parameters: type) -> Callable[..., float]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=2
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    engine.finalize_object()
    loop = ctypes.CFUNCTYPE(ctypes.c_float, *parameters)(engine.get_function_address("loop"))
    loop.engine = engine  # It owns the code.
    return loop


def _reading_text() -> str:
    """`loop(start, length)` sums neighbouring stretches of this length, a cache line of each."""
    vector, each = "<16 x float>", range(STREAMS)
    reads = (
        f"""%skip{n} = mul i64 %length, {n}
        %line{n} = getelementptr i8, ptr %here, i64 %skip{n}
        %x{n} = load {vector}, ptr %line{n}
        %b{n} = fadd {vector} %a{n}, %x{n}"""
        for n in each
    )
    return "\n".join(
        [
            'define float @loop(ptr %start, i64 %length) "min-legal-vector-width"="512" {',
            "entry:",
            "br label %body",
            "body:",
            "%i = phi i64 [0, %entry], [%next, %body]",
            *(f"%a{n} = phi {vector} [zeroinitializer, %entry], [%b{n}, %body]" for n in each),
            "%here = getelementptr i8, ptr %start, i64 %i",
            *reads,
            "%next = add i64 %i, 64",
            "%more = icmp slt i64 %next, %length",
            "br i1 %more, label %body, label %done",
            *_total_text(vector, STREAMS),
        ]
    )


def _total_text(vector: str, count: int) -> list[str]:
    return [
        "done:",
        f"%s0 = fadd {vector} %b0, %b0",
        *(f"%s{n} = fadd {vector} %s{n - 1}, %b{n}" for n in range(1, count)),
        f"%total = call float @llvm.vector.reduce.fadd(float 0.0, {vector} %s{count - 1})",
        "ret float %total",
        "}",
    ]


def _loop_text(lanes: int, chains: int) -> str:
    vector, fma, each = f"<{lanes} x float>", f"@llvm.fma.v{lanes}f32", range(chains)
    half = f"{vector} splat (float 0.5)"
    return "\n".join(
        [
            f"declare {vector} {fma}({vector}, {vector}, {vector})",
            'define float @loop(i64 %count) "min-legal-vector-width"="512" {',
            "entry:",
            "br label %body",
            "body:",
            "%i = phi i64 [0, %entry], [%next, %body]",
            # Each sum starts elsewhere, or the compiler would merge them.
            *(f"%a{n} = phi {vector} [splat (float {n}.0), %entry], [%b{n}, %body]" for n in each),
            *(f"%b{n} = call {vector} {fma}({vector} %a{n}, {half}, {half})" for n in each),
            "%next = add i64 %i, 1",
            "%more = icmp slt i64 %next, %count",
            "br i1 %more, label %body, label %done",
            *_total_text(vector, chains),
        ]
    )
