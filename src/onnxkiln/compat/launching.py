"""Runs a program under `patch`, for `onnxkiln exec`.

The program gets a fresh interpreter, and every Python process that it starts calls `join` through
`startup/sitecustomize.py`. Nothing heavy is imported until the program imports ONNX Runtime, since
it may first set the variables that NumPy and ONNX Runtime read. Each process adds its sessions to
one file, from which the first process prints the table at its exit.
"""

import atexit
import collections
import json
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from onnxkiln.compat.import_hook import when_imported

if TYPE_CHECKING:
    from onnxkiln.compat.patching import Outcome

_VARIABLE = "ONNXKILN_EXEC"
_LONGEST_REMARK = 200


def launch(arguments: Sequence[str], options: Mapping[str, Any]) -> NoReturn:
    """Become `python ARGUMENTS`, so that signals and the exit status are the program's own."""
    import subprocess
    import tempfile

    descriptor, log = tempfile.mkstemp(prefix="onnxkiln-exec-")
    os.close(descriptor)
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        _VARIABLE: json.dumps({"options": options, "log": log, "first": os.getpid()}),
    }
    command = [sys.executable, *arguments]
    if sys.platform == "win32":  # It cannot replace a process.
        try:
            sys.exit(subprocess.call(command, env=environment))
        finally:
            _print_table(log, os.getpid())
    os.execve(sys.executable, command, environment)


def join() -> None:
    """Have this process patch ONNX Runtime as soon as it is imported."""
    if _VARIABLE not in os.environ:
        return
    order = json.loads(os.environ[_VARIABLE])
    atexit.register(_print_table, order["log"], order["first"])
    when_imported("onnxruntime", lambda _: _patch(order))


def _patch(order: Mapping[str, Any]) -> None:
    from onnxkiln.compat.patching import Patch

    keys: list[str] = []  # A forked worker's copy of a session keeps its key.

    def log(outcomes: Sequence["Outcome"]) -> None:
        latest = zip(keys[-len(outcomes) :], outcomes, strict=False)
        lines = "".join(f"{json.dumps([key, *_row(outcome)])}\n" for key, outcome in latest)
        with suppress(OSError):  # A worker may outlive the file, and must not make it again.
            descriptor = os.open(order["log"], os.O_WRONLY | os.O_APPEND)
            with os.fdopen(descriptor, "w") as file:
                file.write(lines)

    def log_new(outcome: "Outcome") -> None:  # Many workers end without running `atexit`.
        keys.append(f"{os.getpid()}-{len(keys)}")
        log([outcome])

    patch = Patch(order["options"], on_session=log_new)
    atexit.register(lambda: log(patch._outcomes_now()))


def _row(outcome: "Outcome") -> tuple[str, str, str]:
    delegated = ", ".join(dict.fromkeys(step.name for step in outcome.report.delegated))
    remark = outcome.report.fallback or (delegated and f"ONNX Runtime runs only {delegated}")
    remark = " ".join(remark.split())
    if len(remark) > _LONGEST_REMARK:
        remark = f"{remark[:_LONGEST_REMARK]}..."
    if outcome.runs_handed_over and not remark:
        remark = f"runs that went to ONNX Runtime: {outcome.runs_handed_over}"
    return outcome.model, outcome.target, remark


def _print_table(log: str, first: int) -> None:
    if os.getpid() != first:
        return
    with suppress(OSError, ValueError):  # The program may have closed its standard error.
        lines = Path(log).read_text().splitlines()
        Path(log).unlink()
        latest = {key: tuple(row) for key, *row in map(json.loads, lines)}
        print(_table(list(latest.values())), file=sys.stderr)


def _table(rows: Sequence[tuple[str, ...]]) -> str:
    if not rows:
        return "onnxkiln: the program made no ONNX Runtime session."
    cells = [("Model", "Target", "Why it fell back" if any(row[2] for row in rows) else "")]
    for (model, target, remark), count in collections.Counter(rows).items():
        name = str(Path(*Path(model).parts[-2:])) if Path(model).is_absolute() else model
        cells.append((name if count == 1 else f"{name} ({count} sessions)", target, remark))
    width = max(len(name) for name, _, _ in cells)
    lines = [f"  {name:{width}}  {target:6}  {remark}".rstrip() for name, target, remark in cells]
    return "\n".join(["onnxkiln:", *lines])
