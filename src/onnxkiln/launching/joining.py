"""Patches ONNX Runtime in each Python process of a program that `exec` started.

`startup/sitecustomize.py` calls `join`. Nothing heavy is imported until the program imports ONNX
Runtime, because it may first set the variables that NumPy and ONNX Runtime read.
"""

from __future__ import annotations

import atexit
import functools
import os

from onnxkiln.compat.import_hook import when_imported
from onnxkiln.launching.table import NANOSECONDS, RUNS, SESSIONS, open_row, print_table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from onnxkiln.base.report import Report

PREFIX = "ONNXKILN_EXEC_"  # Of the variables that `launch.py` sets.
_MOST_OPEN_ROWS = 32  # Each holds a file descriptor.


def join() -> None:
    """Have this process patch ONNX Runtime as soon as it is imported."""
    if f"{PREFIX}OPTIONS" not in os.environ:
        return
    names = "OPTIONS", "WAIT", "TABLE", "FIRST"
    options, wait, folder, first = (os.environ[PREFIX + name] for name in names)
    atexit.register(lambda: print_table(folder) if os.getpid() == int(first) else None)
    when_imported("onnxruntime", lambda _: _patch(options, wait == "1", _Table(folder)))


def _patch(options: str, wait: bool, table: _Table) -> None:
    import json

    from onnxkiln.compat.patching import Patch, PatchedSession

    PatchedSession.observer = table
    Patch(json.loads(options) | {"wait": wait})


class _Table:
    """The `Observer` that counts sessions and runs in the table's rows."""

    def __init__(self, folder: str) -> None:
        self._open_row = functools.lru_cache(_MOST_OPEN_ROWS)(functools.partial(open_row, folder))

    def opened(self, model: str, report: Report) -> None:
        self._row(model, report)[SESSIONS] += 1

    def ran(self, model: str, report: Report | None, nanoseconds: int) -> None:
        row = self._row(model, report)
        row[RUNS] += 1
        row[NANOSECONDS] += nanoseconds

    def _row(self, model: str, report: Report | None) -> memoryview:
        if report is None:
            return self._open_row(model, "ort", "onnxkiln refused these runs")
        remark = report.fallback or ""
        if report.delegated and not remark:
            operators = ", ".join(dict.fromkeys(step.name for step in report.delegated))
            remark = f"ONNX Runtime runs only {operators}"
        return self._open_row(model, report.target, remark)
