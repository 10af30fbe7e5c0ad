"""Counts the standard's operator cases that the native engine and ONNX Runtime each pass.

    python scripts/conformance.py [native] [ort]

ONNX Runtime runs as the check runs it: with Casts around narrow types, and bfloat16 in float32.
"""

import collections
import sys
import warnings
from pathlib import Path

from onnx.backend.test.case.node import collect_testcases

sys.path.insert(0, str(Path(__file__).parents[1]))

from onnxkiln import KilnError, backend
from onnxkiln.check.reference import Reference
from onnxkiln.graph.io.read import read_model
from tests.backend.test_conformance import as_array, assert_same


def on_native(model, inputs):
    return backend.run_model(model, inputs)


def on_ort(model, inputs):
    return Reference(read_model(model)).run(inputs).values()


def outcome(engine, case):
    for inputs, outputs in case.data_sets:
        pairs = zip(case.model.graph.input, map(as_array, inputs), strict=True)
        try:
            results = engine(case.model, {info.name: x for info, x in pairs})
            for got, want in zip(results, map(as_array, outputs), strict=True):
                assert_same(got, want, case)
        except KilnError:
            return "refused"
        except AssertionError:
            return "other values"
    return "passed"


if __name__ == "__main__":
    engines = {"native": on_native, "ort": on_ort}
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
        for name in sys.argv[1:] or engines:
            print(name, dict(collections.Counter(outcome(engines[name], case) for case in cases)))
