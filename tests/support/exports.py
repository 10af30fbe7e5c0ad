"""A small model for the tests of the C interface, and ways to build programs that call it."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from onnxkiln.exporting.binding import ExportedModel
from onnxkiln.exporting.linking import find_zig
from onnxkiln.exporting.platforms import system_named
from tests.support.models import build

C_TESTS = Path(__file__).parents[1] / "exporting/interface_test.c"

# y[n, j] = 64 * ids[n] * x[n, 0] + bias[j], if x's other columns are 0. Then come a size that
# depends on data, a loop, a selection, and a function of the C library.
TINY = build(
    """(int64[N] ids, float[N,4] x, int64 length, int64 turns, float[256] bias)
        => (float[N,256] y, float[M] ramp, float total, int64[1,K] places, float[N,4] angles) {
        rows = Gather(table, ids)
        scales = MatMul(x, first_column)
        scaled = Mul(rows, scales)
        product = MatMul(scaled, ones)
        y = Add(product, bias)
        steps = Range(zero, length, one)
        ramp = Cast<to = 1>(steps)
        total = Loop(turns, , start) <body = step (int64 i, bool go, float sum)
            => (bool on, float next) {
            on = Identity(go)
            next = Add(sum, half)
        }>
        places = NonZero(ids)
        angles = Asinh(x)
    }""",
    {
        "table": np.arange(10, dtype=np.float32)[:, None].repeat(64, 1),
        "first_column": np.eye(4, 1, dtype=np.float32),
        "ones": np.ones((64, 256), np.float32),
        "bias": np.arange(256, dtype=np.float32),
        "zero": 0,
        "one": 1,
        "start": 0.0,
        "half": 0.5,
    },
)


def _every_function():
    unary = "Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Exp Log Erf Round Elu"
    calls = [f"{name}(@)" for name in (*unary.split(), "Softplus")]
    calls += ["Pow(@, @)", "Mod<fmod = 1>(@_0, @)"]
    outputs, nodes = [], []
    for kind, x in (("float", "x"), ("double", "d")):
        outputs += [f"{kind}[N] {x}_{n}" for n in range(len(calls))]
        nodes += [f"{x}_{n} = {call.replace('@', x)}" for n, call in enumerate(calls)]
    return build(f"(float[N] x, double[N] d) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}")


MATHS = _every_function()


def maths_inputs(scale=1.0):
    d = np.linspace(-3, 3, 1000) * scale
    return {"x": d.astype(np.float32), "d": d}


def tiny_inputs(rows=3, length=5, turns=4):
    rng = np.random.default_rng(rows)
    return {
        "ids": rng.integers(0, 10, rows),
        "x": rng.standard_normal((rows, 4), np.float32),
        "length": np.array(length),
        "turns": np.array(turns),
    }


def assert_identical(actual, expected):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (wanted.dtype, wanted.shape), name
        assert actual[name].tobytes() == wanted.tobytes(), name


def opened(made, threads=2):
    return ExportedModel(made.library, made.weights, threads)


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def under_valgrind(*command):
    if not shutil.which("valgrind"):
        pytest.skip("run .ci/export-setup first")
    checks = "--leak-check=full", "--show-leak-kinds=all", "--errors-for-leak-kinds=all"
    own_allocator = "--soname-synonyms=somalloc=nouserintercepts"
    return run(
        "valgrind", "-q", "--error-exitcode=9", "--fair-sched=yes", *checks, own_allocator, *command
    )


def compile_c(source, program, *exports, target=None):
    """Link a C program with libraries: by the system's compiler, or by zig for `target`."""
    compiler = [find_zig(), "cc", "-target", target] if target else ["cc"]
    linked = [
        x.library.with_suffix(".lib") if x.system == "windows" else x.library for x in exports
    ]
    flags = [*(f"-I{each.header.parent}" for each in exports), *linked]
    if "windows" in (target or ""):
        flags += [flag.format(zig=find_zig().parent) for flag in system_named("windows").link_flags]
        flags += ["-lapi-ms-win-crt-runtime-l1-1-0", "-lapi-ms-win-crt-filesystem-l1-1-0"]
        flags += [C_TESTS.with_name("windows_start.c"), "-mno-stack-arg-probe"]
        flags += ["-Wl,--entry=mainCRTStartup", "-Wl,--subsystem,console"]
    else:
        flags += ["-pthread", "-lm", *(f"-Wl,-rpath,{each.library.parent}" for each in exports)]
    run(*compiler, "-O2", "-Wall", "-Wextra", "-Werror", source, *flags, "-o", program)
    return program
