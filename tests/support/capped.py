"""Puts bad models through onnxkiln, each in a fork with a cap on memory and on CPU time.

`python -m tests.support.capped ACTION FAMILY [FIRST LAST]` prints what became of each. For a longer
search than the tests make, try `compile damaged 0 10000`.
"""

import functools
import math
import os
import resource
import signal
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import numpy as np

import onnxkiln
from onnxkiln.base.signature import Signature
from onnxkiln.graph.io.read import read_model
from onnxkiln.graph.signature import input_specs
from tests.support import excess
from tests.support.damage import damaged
from tests.support.native import Native

MOST_BYTES = 4 << 30
MOST_CPU_SECONDS = 20


def _compile(data, inputs):
    native, specs = Native(data), input_specs(read_model(data))
    if inputs is None:
        shapes = [[n if isinstance(n, int) else 70 for n in spec.shape] for spec in specs]
        pairs = zip(specs, shapes, strict=True)
        inputs = {x.name: np.ones(shape, x.dtype) for x, shape in pairs if math.prod(shape) < 1e8}
    native.run(Signature(specs, ()).check_inputs(inputs), threads=1)


def _optimize(data, inputs):
    with tempfile.TemporaryDirectory() as folder:
        onnxkiln.optimize(data, Path(folder, "result.onnx"))


def _load(target, data, inputs):
    with onnxkiln.load(data, target=target) as session:
        if inputs is not None:
            session.run(inputs)


ACTIONS = {"compile": _compile, "optimize": _optimize}
ACTIONS |= {target: functools.partial(_load, target) for target in ("auto", "native", "ort")}


def _attempt(action, data, inputs):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        action(data, inputs)
    except onnxkiln.KilnError as error:
        # A preparing process that breaks is reported with a KilnError too.
        broke = any(word in str(error) for word in ("internal error", "by signal", "with signal"))
        return f"a fault: {str(error)[:200]!r}" if broke else "refused"
    except BaseException as error:
        ours = [at for at in traceback.extract_tb(error.__traceback__) if "onnxkiln" in at.filename]
        place = " < ".join(f"{Path(at.filename).name}:{at.lineno}" for at in ours[:-4:-1])
        return f"{type(error).__name__} at {place}: {str(error)[:100]!r}"
    return "accepted"


def outcome(action, data, inputs):
    """Either "accepted", "refused", or what went wrong."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, _attempt(action, data, inputs).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        said = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return said or f"ended by {signal.Signals(-status).name if status < 0 else status}"


def _models(family, *seeds):
    if family == "damaged":
        return ((seed, *damaged(seed)) for seed in range(*map(int, seeds)))
    table = getattr(excess, family.upper())
    return ((name, make().SerializeToString(), None) for name, make in table.items())


def main(action, family, *seeds):
    warnings.simplefilter("ignore")
    # What this first call imports and compiles, no fork has to.
    ACTIONS[action](excess.model("y = Neg(x)").SerializeToString(), None)
    for name, data, inputs in _models(family, *seeds):
        print(f"{name}: {outcome(ACTIONS[action], data, inputs)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
