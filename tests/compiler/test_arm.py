"""Executes the Arm kernels under QEMU. `.ci/arm-setup` unpacks it, and an arm64 Python."""

import functools
import math
import os
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

import onnxkiln
from onnxkiln.base.cpu import resolve_cpu
from onnxkiln.base.formats import Format, FormatPlan
from onnxkiln.compiler.build import compile_model
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.compiler.test_attention import MASKED, attention, grouped, grouped_operands, operands
from tests.compiler.test_blocks import FORMATS, block_product, exact_rows
from tests.compiler.test_maths import FUNCTIONS
from tests.compiler.test_precision import MIXED
from tests.support import arm_guest
from tests.support.layers import floats, layer
from tests.support.models import (
    MINILM,
    MINILM_INT8,
    assert_close,
    build,
    minilm_inputs,
    minilm_path,
    normal,
    ort_answer,
)

pytestmark = pytest.mark.system

TOOLS = Path(os.environ.get("ONNXKILN_TEST_TOOLS", Path.home() / ".cache/onnxkiln-test-tools"))
# The emulated CPUs have no more than each level allows, so a stray instruction faults.
EMULATED = {"armv8-a": "cortex-a53", "armv8.2-a": "neoverse-n1", "armv8.6-a": "max"}


class Case(NamedTuple):
    model: Any
    feeds: list
    precision: str = "f32"
    tolerance: float = 1e-5


@pytest.fixture
def on_arm(tmp_path):
    """Compile cases here and run them there. Gives the outputs and the compilation of each."""
    arm = TOOLS / "arm"
    if not (arm / "complete").exists():
        pytest.skip("run .ci/arm-setup first")

    def run(cpu, cases, guard_pages=True):
        compilations = {}
        for name, case in cases.items():
            graph = read_model(case.model)
            clean_up(graph, portable=False)
            with (tmp_path / f"{name}.program").open("wb") as file:
                compilations[name] = compile_model(
                    graph, file, cpu=resolve_cpu(cpu), formats=FormatPlan(Format(case.precision))
                )
            for number, feed in enumerate(case.feeds):
                np.savez(tmp_path / f"{name}.{number}.in.npz", **feed)
        emulator = [arm / "qemu-aarch64", "-cpu", EMULATED[cpu], "-L", arm / "root"]
        guest = subprocess.run(
            [*emulator, arm / "root/usr/bin/python3", "-P", arm_guest.__file__, tmp_path],
            env={
                "PYTHONPATH": f"{arm / 'packages'}:{Path(onnxkiln.__file__).parents[1]}",
                "PYTHONPYCACHEPREFIX": str(arm / "bytecode"),
                "ONNXKILN_DEBUG": str(int(guard_pages)),
            },
            capture_output=True,
            text=True,
        )
        assert guest.returncode == 0, f"in {guest.stdout.splitlines()[-1:]}: {guest.stderr}"
        answers = {
            name: [dict(np.load(file)) for file in sorted(tmp_path.glob(f"{name}.*.out.npz"))]
            for name in cases
        }
        return answers, compilations

    return run


def assert_all_agree(cases, answers):
    for name, case in cases.items():
        print(name)  # Shown if it fails.
        for feed, answer in zip(case.feeds, answers[name], strict=True):
            assert_close(answer, ort_answer(case.model, feed), case.tolerance)


def noise(*shapes):
    return [{"x": normal(*shape)} for shape in shapes]


def integers(dtype, *shape):
    bounds = np.iinfo(dtype)
    return np.random.default_rng(0).integers(bounds.min, bounds.max, shape, dtype, endpoint=True)


IMAGES = noise((1, 6, 5, 6), (2, 6, 23, 11))
image_layer = functools.partial(layer, shape=["N", 6, "H", "W"])

TEMPLATES = {
    "mixed": Case(MIXED, noise((2, 33, 9, 8), (1, 33, 30, 21)), tolerance=1e-4),
    "deep": Case(layer("MatMul", ["N", 1100], normal(1100, 130)), noise((0, 1100), (101, 1100))),
    "free": Case(
        build("(float[B,M,K] a, float[K,N] b) => (float[B,M,N] y) { y = MatMul(a, b) }"),
        [{"a": normal(2, m, k), "b": normal(k, n)} for m, k, n in [(5, 9, 70), (1, 900, 3)]],
    ),
    "attention": Case(
        attention(5, 19, "B,1,1,K", MASKED),
        [
            operands(b, q, k, 5, 19)
            | {"mask": np.where(np.arange(k) % 3, -np.inf, normal(b, 1, 1, k))}
            for b, q, k in [(1, 1, 1), (2, 17, 97), (1, 150, 200)]
        ],
    ),
    "decode": Case(
        grouped(6, 2, 22, "float16"),
        [grouped_operands(6, 2, 22, queries, 200, np.float16) for queries in (1, 20)],
    ),
    "grouped": Case(layer("Conv", ["N", 6, "H", "W"], normal(18, 2, 3, 3), group=3), IMAGES),
    "wide": Case(
        layer("Conv", ["N", 64, "H", "W"], normal(64, 64, 3, 3), pads=[1] * 4),
        noise((1, 64, 17, 15)),
        tolerance=1e-4,
    ),
    "transposed": Case(
        layer("ConvTranspose", ["N", 6, "H", "W"], normal(6, 5, 3, 3), strides=[2, 2]), IMAGES
    ),
    "resize": Case(
        layer("Resize", ["N", 6, "H", "W"], None, floats(1, 1, 1.5, 2), mode="linear"), IMAGES
    ),
    "pool": Case(image_layer("MaxPool", kernel_shape=[3, 3], strides=[2, 2]), IMAGES),
    "softmax": Case(image_layer("Softmax", axis=1), IMAGES),
    "argmax": Case(image_layer("ArgMax", axis=3), IMAGES),
    "transpose": Case(image_layer("Transpose", perm=[3, 1, 0, 2]), IMAGES),
    "nonzero": Case(image_layer("NonZero"), IMAGES),
    "recurrent": Case(
        layer("LSTM", ["T", "N", 5], normal(1, 28, 5), normal(1, 28, 7), hidden_size=7),
        noise((9, 3, 5)),
    ),
    "conversions": Case(
        build(
            """(float[N] x) => (float16[N] half, float[N] back, int64[N] whole, int8[N] byte) {
                half = Cast <to = 10> (x)
                back = Cast <to = 1> (half)
                large = Mul(x, gain)
                whole = Cast <to = 7> (large)
                byte = QuantizeLinear(large, step, zero)
            }""",
            {"gain": 100.0, "step": 0.5, "zero": np.int8(3)},
        ),
        noise((1,), (1003,)),
    ),
}


@pytest.mark.parametrize("cpu", ["armv8-a", "armv8.6-a"])
def test_every_template_agrees_with_ort(on_arm, cpu):
    answers, compilations = on_arm(cpu, TEMPLATES)
    assert_all_agree(TEMPLATES, answers)
    ran = {kernel.partition("_")[0] for each in compilations.values() for kernel in each.kernels}
    assert ran >= {"attention", "chain", "conv", "map", "matmul", "reduce", "tile"}


def test_vector_functions_and_the_c_library_stay_within_their_bounds(on_arm):
    every_exponent = np.arange(0, 2**32, 400_009, dtype=np.uint32).view(np.float32)
    special = [0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 88.7, 88.8, -103.9, 1e-45]
    x = np.concatenate([every_exponent, np.linspace(-10, 10, 10_001), special], dtype=np.float32)
    exact = FUNCTIONS | {"Atan": np.arctan, "Tan": np.tan, "Asinh": np.arcsinh, "Round": np.rint}
    cases = {name: Case(layer(name, ["N"]), [{"x": x}]) for name in exact}
    cases["double"] = Case(
        build("(double[N] x) => (double[N] y, double[N] z) { y = Exp(x) z = Pow(y, x) }"),
        [{"x": np.linspace(-3, 3, 11)}],
    )
    answers, _ = on_arm("armv8-a", cases)
    for name, function in exact.items():
        with np.errstate(all="ignore"):
            wanted = function(x.astype(np.float64))
            wanted = np.where(np.isinf(wanted.astype(np.float32)), wanted * np.inf, wanted)
        np.testing.assert_allclose(answers[name][0]["y0"], wanted, 4e-7, 3e-45, err_msg=name)
    np.testing.assert_allclose(answers["double"][0]["z"], math.e ** np.linspace(-3, 3, 11) ** 2)


@pytest.mark.parametrize("cpu", EMULATED)
def test_integer_products_are_exact(on_arm, cpu):
    cases, wanted = {}, {}
    for left, right in [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8")]:
        x, w = integers(left, 37, 70), integers(right, 70, 21)
        model = build(
            f"({left}[N,70] x) => (int32[N,21] y) {{ y = MatMulInteger(x, w, a, b) }}",
            {"w": w, "a": np.array(5, left), "b": np.array(9, right)},
        )
        cases[left + right] = Case(model, [{"x": x}])
        wanted[left + right] = (x.astype(np.int32) - 5) @ (w.astype(np.int32) - 9)
    answers, _ = on_arm(cpu, cases)
    for name, product in wanted.items():
        np.testing.assert_array_equal(answers[name][0]["y"], product, name)


@pytest.mark.parametrize("cpu", ["armv8-a", "armv8.2-a"])
def test_integer_sums_of_blocks_are_exact(on_arm, cpu):
    x = exact_rows(7)
    products = {"_".join(map(str, form)): block_product(*form) for form in FORMATS}
    answers, _ = on_arm(cpu, {name: Case(each[0], [{"x": x}]) for name, each in products.items()})
    for name, (_, weights) in products.items():
        assert_close(answers[name][0], {"y": (x @ weights).astype(np.float32)}, 2e-6)


@pytest.mark.parametrize(
    ("cpu", "precision", "instructions"),
    [
        ("armv8.2-a", "int8", ["sdot"]),
        ("armv8.6-a", "int8", ["smmla"]),
        ("armv8.6-a", "bf16", ["bfmmla", "bfdot"]),  # Attention takes the second.
    ],
)
def test_lower_precision_uses_its_instruction_and_stays_close(on_arm, cpu, precision, instructions):
    cases = {"mixed": Case(MIXED, noise((2, 33, 9, 8)), precision, tolerance=0.05)}
    answers, compilations = on_arm(cpu, cases)
    assert_all_agree(cases, answers)
    code = "".join(compilations["mixed"].kernels.values())
    assert all(f"neon.{instruction}" in code for instruction in instructions)


@pytest.mark.parametrize(("precision", "instruction"), [("int8", "smmla"), ("bf16", "bfmmla")])
def test_matrix_instructions_are_exact_in_every_tile(on_arm, precision, instruction):
    """The columns take each width of tile, the rows each height, and one depth two segments."""
    cases, wanted = {}, {}
    for depth, columns in [(13, 3), (8, 7), (21, 23), (11_001, 12)]:
        x, w = integers("int8", 9, depth), integers("int8", depth, columns)
        if precision == "int8":
            text = f"(int8[N,{depth}] x) => (int32[N,{columns}] y0) {{ y0 = MatMulInteger(x, w) }}"
            model = build(text, {"w": w})
        else:  # Small integers, whose products and sums are exact.
            x, w = (x // 16).astype(np.float32), (w // 16).astype(np.float32)
            model = layer("MatMul", ["N", depth], w)
        feeds = [{"x": x[:rows]} for rows in range(1, 10)]
        cases[f"d{depth}"] = Case(model, feeds, "f32" if precision == "int8" else precision)
        wanted[f"d{depth}"] = x.astype(np.int64) @ w.astype(np.int64)
    answers, compilations = on_arm("armv8.6-a", cases)
    for name, product in wanted.items():
        assert f"neon.{instruction}" in "".join(compilations[name].kernels.values())
        for rows, answer in enumerate(answers[name], 1):
            np.testing.assert_array_equal(answer["y0"], product[:rows], name)


def test_an_index_outside_its_axis_is_an_error(on_arm):
    model = build("(int64[N] x) => (float[N,3] y) { y = Gather(w, x) }", {"w": normal(5, 3)})
    answers, _ = on_arm("armv8-a", {"gather": Case(model, [{"x": np.array([1, 5])}])})
    assert "is 5, outside an axis of size 5" in str(answers["gather"][0]["error"])


@pytest.mark.parametrize(("address", "tolerance"), [(MINILM, 1e-4), (MINILM_INT8, 0.1)])
def test_a_transformer_agrees_with_ort(on_arm, address, tolerance):
    feeds = [minilm_inputs(2, 4, padded=True), minilm_inputs(1, 3)]
    cases = {"minilm": Case(minilm_path(address), feeds, tolerance=tolerance)}
    assert_all_agree(cases, on_arm("armv8.2-a", cases, guard_pages=False)[0])
