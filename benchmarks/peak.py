"""How close two transformers come to the CPU's peak rate of multiply-adds."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import llvmlite.binding as llvm

from benchmarks import contest
from benchmarks.contest import THREADS
from benchmarks.figures import Figure
from benchmarks.suite import ROWS
from onnxkiln.tools.bench.rounds import alternate

# Independent sums: enough to cover 2 to 4 pipes of latency 4, and few enough for the registers.
CHAINS_BY_REGISTERS = {16: 12, 32: 24}
ITERATIONS = 5_000_000  # About 15 ms, beside which waking a thread costs nothing.


def encoder_flops(batch: int, length: int, *, layers: int, width: int) -> int:
    """The products of a transformer encoder whose hidden layer is four times its width."""
    per_token = 12 * width**2 + 2 * length * width
    return 2 * layers * batch * length * per_token


FLOPS = {
    "minilm-8x128": encoder_flops(8, 128, layers=6, width=384),
    "vit": encoder_flops(1, 197, layers=12, width=768) + 2 * 196 * 768 * (3 * 16 * 16),
}


def measure(key: str, quick: bool) -> list[Figure]:
    row = ROWS[key]
    loop, loop_flops = compile_fma_loop()
    with contest.load(row.model) as session, ThreadPoolExecutor(THREADS) as pool:
        calls = {
            "model": partial(session.run, row.inputs()),
            "peak": lambda: list(pool.map(loop, [ITERATIONS] * THREADS)),
        }
        times = alternate(calls, contest.rounds(quick))
    peaks = [THREADS * loop_flops / seconds / 1e9 for seconds in times["peak"]]
    rates = [FLOPS[key] / seconds / 1e9 for seconds in times["model"]]
    shares = [100 * rate / peak for rate, peak in zip(rates, peaks, strict=True)]
    return [
        Figure.of(row.title, "onnxkiln", rates, "GFLOP/s"),
        Figure.of(row.title, "FMA peak", peaks, "GFLOP/s"),
        Figure.of(row.title, "share of the peak", shares, "%", "at least 80"),
    ]


def compile_fma_loop() -> tuple[Callable[[int], float], int]:
    """A loop of nothing but multiply-adds on the widest vectors, and its operations a call."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes = 16 if features.get("avx512f") else 8 if features.get("avx2") else 4
    chains = CHAINS_BY_REGISTERS[16 if lanes == 8 else 32]
    machine = llvm.Target.from_default_triple().create_target_machine(
        cpu=llvm.get_host_cpu_name(), features=features.flatten(), opt=2
    )
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(_loop_text(lanes, chains)), machine)
    engine.finalize_object()
    loop = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int64)(engine.get_function_address("loop"))
    loop.engine = engine  # It owns the code.
    return loop, 2 * lanes * chains * ITERATIONS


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
            "done:",
            f"%s0 = fadd {vector} %b0, %b0",
            *(f"%s{n} = fadd {vector} %s{n - 1}, %b{n}" for n in each[1:]),
            f"%total = call float @llvm.vector.reduce.fadd(float 0.0, {vector} %s{chains - 1})",
            "ret float %total",
            "}",
        ]
    )
