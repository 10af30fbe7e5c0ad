"""Bad files get a KilnError within a cap on memory and time, and the manual states the limits."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import onnxkiln
from onnxkiln.base import specs
from onnxkiln.check.inputs import search
from onnxkiln.compiler.kernels import product
from onnxkiln.compiler.tensor import core, sizes
from onnxkiln.engine import abi
from onnxkiln.graph import limits
from onnxkiln.preparation import supervisor
from tests.support import excess
from tests.support.preparing import assert_dense, dense

ROOT = Path(__file__).parents[1]


def outcomes(*arguments):
    result = subprocess.run(
        [sys.executable, "-m", "tests.support.capped", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"ONNXKILN_DEBUG": str(int("damaged" in arguments))},
        capture_output=True,
        errors="replace",  # ONNX Runtime logs the damaged bytes.
    )
    assert result.returncode == 0, result.stderr
    found = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert {name: what for name, what in found.items() if what not in ("accepted", "refused")} == {}
    return found


def those(found, verdict):
    return {name for name, what in found.items() if what == verdict}


@pytest.mark.slow
@pytest.mark.parametrize("action", ["native", "auto", "optimize"])
def test_a_broken_model_is_refused(action):
    assert those(outcomes(action, "broken"), "refused") == set(excess.BROKEN)


@pytest.mark.slow
def test_what_exceeds_memory_is_refused_before_it_is_allocated():
    assert those(outcomes("compile", "excesses"), "refused") == set(excess.EXCESSES)


@pytest.mark.slow
def test_optimize_writes_or_refuses_what_exceeds_memory():
    assert set(outcomes("optimize", "excesses")) == set(excess.EXCESSES)


@pytest.mark.slow
def test_long_chains_and_shared_values_take_no_time_for_each_path():
    found = outcomes("compile", "labyrinths")
    assert those(found, "refused") <= {"nested slices", "nested lookups"}
    assert set(found) == set(excess.LABYRINTHS)


@pytest.mark.slow
@pytest.mark.parametrize(("action", "count"), [("compile", 400), ("optimize", 150), ("auto", 6)])
def test_absurd_attributes_and_operands_raise_nothing_but_kiln_errors(action, count):
    found = outcomes(action, "damaged", 0, count)
    assert len(found) == count
    assert those(found, "refused") and those(found, "accepted")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["native", "ort"])
def test_a_damaged_kiln_file_is_refused_or_answers_rightly(target, tmp_path):
    onnxkiln.prepare(dense(), tmp_path / "sound.kiln", target=target)
    sound, rng, refused = (tmp_path / "sound.kiln").read_bytes(), random.Random(0), 0
    in_use = [at for at, byte in enumerate(sound) if byte]
    for number in range(300):
        data, at = bytearray(sound), rng.choice(in_use)
        data[at : at + rng.choice([1, 1, 1, 8, len(data)])] = rng.randbytes(rng.choice([1, 1, 8]))
        path = tmp_path / f"{number}.kiln"
        path.write_bytes(data)
        try:
            with onnxkiln.load(path, prepare=False) as session:
                assert_dense(session)  # The damage is in the source, which a run does not read.
        except onnxkiln.KilnError:
            refused += 1
    assert refused > 200


def test_text_that_is_not_utf8_stops_optimize_with_a_model_error(tmp_path):
    model = dense()
    model.producer_name = "spoiled"
    with pytest.raises(onnxkiln.ModelError, match="damaged"):
        onnxkiln.optimize(
            model.SerializeToString().replace(b"spoi", b"\xffpoi"), tmp_path / "o.onnx"
        )


@pytest.mark.parametrize(
    ("row", "value"),
    [
        ("Nodes", f"{limits.MOST_NODES:,}"),
        ("Nesting", limits.DEEPEST_NESTING),
        ("Axes of an input", limits.HIGHEST_RANK),
        ("One axis", f"{specs.LONGEST_AXIS:,}"),
        ("One weight", f"{limits.LARGEST_TENSOR >> 40} TiB"),
        ("A sparse weight", f"{limits.LARGEST_SPARSE_TENSOR >> 30} GiB"),
        ("Axes of an intermediate tensor", core.MOST_AXES),
        ("A list of sizes", f"{sizes.LONGEST_LIST:,}"),
        ("Positions in a convolution", f"{product.MOST_TAPS:,}"),
        ("A computed constant", f"{core.MOST_GROWTH} times"),
        ("A computed constant", f"{core.FREE_BYTES >> 20} MiB"),
        ("Threads", abi.MOST_THREADS),
        ("Time", f"{supervisor.DEFAULT_TIMEOUT:,.0f} s"),
        ("Time without", f"{supervisor.LONGEST_STALL:.0f} s"),
        ("Search for inputs", f"{search.SEARCH_SECONDS:.0f} s"),
        ("A generated input", f"{search.MOST_FIXED_ELEMENTS:,}"),
        ("Over 16 MiB", f"{2 * abi.RUNS_BETWEEN_TRIMS} runs"),
    ],
)
def test_the_manual_has_the_limits_of_the_code(row, value):
    lines = (ROOT / "docs/limits.md").read_text().splitlines()
    assert any(line.startswith(f"| {row}") and f" {value}" in line for line in lines)
