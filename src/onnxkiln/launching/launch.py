"""Starts a program for `onnxkiln exec`, with an environment that makes its processes use onnxkiln.

This runs before every program, however short, so it imports as little as it can.
"""

# Importing pathlib would slow a short program.
# ruff: noqa: PTH100, PTH102, PTH106, PTH110, PTH113, PTH118, PTH119, PTH122

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.launching.joining import PREFIX
from onnxkiln.launching.shim import HERE, preloading
from onnxkiln.launching.table import print_table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any, NoReturn

_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")
_OF_A_MODEL = {"precision", "tolerance", "skip", "cpu", "padding"}  # They change what is prepared.


def launch(
    program: Sequence[str], options: Mapping[str, Any], *, is_module: bool, wait: bool
) -> NoReturn:
    """Become the program, so that signals and the exit status are its own.

    `options` are those of `load` that are not at their defaults.
    """
    file, command = _resolve(["-m", *program] if is_module else program, is_module)
    ours = {"OPTIONS": _as_json(options), "WAIT": str(int(wait)), "FIRST": str(os.getpid())}
    environment = os.environ | {"PYTHONPATH": _before(os.path.join(HERE, "startup"), "PYTHONPATH")}
    try:
        for_shim, for_loader = preloading(options)
    except (KilnError, OSError) as error:
        if not os.path.basename(file).lower().startswith("python"):
            print(f"warning: only Python code can run on onnxkiln here: {error}", file=sys.stderr)
    else:
        ours |= for_shim
        ours["VARIANT"] = _as_json({name: options[name] for name in options.keys() & _OF_A_MODEL})
        environment |= {name: _before(value, name) for name, value in for_loader.items()}
    temporary = os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp"
    ours["TABLE"] = table = os.path.abspath(f"{temporary}/onnxkiln-exec-{os.urandom(8).hex()}")
    with suppress(OSError):  # The program then runs without a table.
        os.mkdir(table, 0o700)
    environment |= {PREFIX + name: value for name, value in ours.items()}
    try:
        if sys.platform == "win32":  # It cannot replace a process.
            import subprocess

            try:
                sys.exit(subprocess.call([file, *command[1:]], env=environment))
            finally:
                print_table(table)
        for ignored in (
            signal.SIGPIPE,
            signal.SIGXFSZ,
        ):  # The program would inherit Python's choice.
            signal.signal(ignored, signal.SIG_DFL)
        os.execve(file, command, environment)
    except OSError as error:
        with suppress(OSError):
            os.rmdir(table)
        raise InputError(f"cannot run {program[0]}: {error.strerror}") from None


def _resolve(words: Sequence[str], is_module: bool) -> tuple[str, list[str]]:
    """The file to execute, and its arguments."""
    name, as_python = words[0], (sys.executable, [sys.executable, *words])
    if is_module or (name.endswith(_PYTHON_SUFFIXES) and os.path.exists(name)):
        return as_python
    if found := _executable(name):
        return found, [*words]
    if not os.path.exists(name):
        raise InputError(
            f"{name} does not exist, here or on the PATH. "
            "Name a command, a Python script, or -m MODULE."
        )
    if os.path.isfile(name) and os.path.splitext(name)[1]:
        raise InputError(
            f"{name} is not executable. Name its interpreter first, as in `node app.js`."
        )
    return as_python


def _executable(name: str) -> str | None:
    """Find a command on the PATH, or else in the current folder."""
    if sys.platform == "win32":
        import shutil

        return shutil.which(name)
    folders = [""] if "/" in name else [*os.get_exec_path(), "."]
    paths = (os.path.join(folder, name) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def _as_json(options: Mapping[str, Any]) -> str:
    if not options:
        return "{}"
    import json

    return json.dumps(options, sort_keys=True)


def _before(value: str, variable: str) -> str:
    return os.pathsep.join(filter(None, (value, os.environ.get(variable))))
