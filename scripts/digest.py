"""Digests what the compiler makes, to show that a refactoring changes none of it.

    python scripts/digest.py --graphs 300 --models > before.txt
    python scripts/digest.py --graphs 300 --models | diff before.txt -

Each line names a model, then digests its kernels, its walker, its plan and its packed weights.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import xxhash

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.suite import MODELS, model_path
from onnxkiln.base.cpu import resolve_cpu
from onnxkiln.base.errors import KilnError
from onnxkiln.base.formats import Format, FormatPlan
from onnxkiln.compiler.build import compile_model
from onnxkiln.engine.image import Image
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.passes.pipeline import clean_up
from tests.differential.cases import seeded_case

# Random graphs take turns at these, so that every instruction set and precision is digested.
BUILDS = [
    ("x86-64-v3", Format.F32),
    ("x86-64-v4", Format.F32),
    ("armv8-a", Format.F32),
    ("x86-64-v4-bf16", Format.BF16),
    ("x86-64-v3-vnni", Format.INT8),
]


def digests(source, cpu, format_):
    with tempfile.TemporaryFile() as file:
        try:
            model = read_model(source)
            clean_up(model, portable=False)
            compile_model(model, file, cpu=resolve_cpu(cpu), formats=FormatPlan(format_))
        except KilnError as error:
            return f"refused with {type(error).__name__}"
        file.seek(0)
        image = Image(memoryview(file.read()))
    parts = {
        "kernels": image.header.kernels.code,
        "runtime": image.header.runtime.code,
        "plan": bytes(image.header.table) + bytes(image.header.registers),
        "weights": image.weights,
    }
    return " ".join(f"{name}={xxhash.xxh3_64_hexdigest(data)}" for name, data in parts.items())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=0, help="how many random graphs")
    parser.add_argument("--models", nargs="*", choices=MODELS, help="of the suite; all if none")
    options = parser.parse_args()
    for seed in range(options.graphs):
        cpu, format_ = BUILDS[seed % len(BUILDS)]
        print(f"graph-{seed}", digests(seeded_case(seed).model, cpu, format_), flush=True)
    if options.models is not None:
        for name in options.models or MODELS:
            print(name, digests(model_path(name), "x86-64-v4-bf16", Format.F32), flush=True)


if __name__ == "__main__":
    main()
