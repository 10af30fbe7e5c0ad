"""Runs under an Arm emulator, with only NumPy and xxhash: answers each case in a folder.

A case is an image `NAME.program` with inputs `NAME.N.in.npz`. Its outputs go to `NAME.N.out.npz`.
"""

import os
import sys
from pathlib import Path

import numpy as np

from onnxkiln.base.errors import KilnError
from onnxkiln.base.runner import Request
from onnxkiln.base.system import map_file
from onnxkiln.engine.program import Program

THREADS = 2


def answer(image):
    program = Program(map_file(image))
    files = sorted(image.parent.glob(f"{image.stem}.*.in.npz"))
    requests = [Request(dict(np.load(file))) for file in files]
    together = program.run_many(requests, THREADS)
    for file, request, in_lockstep in zip(files, requests, together, strict=True):
        try:
            outputs = program.run(request, THREADS)
        except KilnError as error:
            assert str(error) == str(in_lockstep)
            outputs = {"error": np.array(str(error))}
        else:
            for name, alone in outputs.items():
                assert np.array_equal(alone, in_lockstep[name], equal_nan=True), name
        np.savez(str(file).replace(".in.npz", ".out.npz"), **outputs)


if __name__ == "__main__":
    assert os.uname().machine == "aarch64"
    for image in sorted(Path(sys.argv[1]).glob("*.program")):
        print(image.stem, flush=True)
        answer(image)
