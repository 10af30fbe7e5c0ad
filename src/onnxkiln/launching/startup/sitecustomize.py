"""`onnxkiln exec` puts this folder on PYTHONPATH, so each Python of the program runs this first."""

import contextlib
import os
import sys

_folder = os.path.dirname(__file__)  # noqa: PTH120 - pathlib would slow every start
sys.path[:] = [entry for entry in sys.path if entry != _folder]

with contextlib.suppress(ImportError):  # The program may start a Python that has no onnxkiln.
    from onnxkiln.launching.joining import join

    join()

# This module hides the installation's own, if there is one.
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ModuleNotFoundError as error:
    sys.modules["sitecustomize"] = _this
    if error.name != "sitecustomize":
        raise
