"""Starts a program for `onnxkiln exec`, with an environment that makes its processes use onnxkiln.

This runs before every program, however short, so it imports as little as it can.
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.launching.joining import PREFIX
from onnxkiln.launching.shim import preloading
from onnxkiln.launching.table import print_table

_HERE = Path(__file__).parent
_PYTHON_SUFFIXES = (".py", ".pyc", ".pyw", ".pyz", ".zip")


def launch(program: Sequence[str], options: Mapping[str, Any], *, is_module: bool) -> NoReturn:
    """Become the program, so that signals and the exit status are its own."""
    file, command = _resolve(["-m", *program] if is_module else program, is_module)
    ours = {"OPTIONS": json.dumps(options), "FIRST": str(os.getpid())}
    environment = os.environ | {"PYTHONPATH": _before(str(_HERE / "startup"), "PYTHONPATH")}
    try:
        for_shim, for_loader = preloading(options)
    except KilnError as error:
        if not Path(file).name.lower().startswith("python"):
            print(f"warning: only Python code can run on onnxkiln here: {error}", file=sys.stderr)
    else:
        ours |= for_shim
        environment |= {name: _before(value, name) for name, value in for_loader.items()}
    ours["TABLE"] = table = tempfile.mkdtemp(prefix="onnxkiln-exec-")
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
        Path(table).rmdir()
        raise InputError(f"cannot run {program[0]}: {error.strerror}") from None


def _resolve(words: Sequence[str], is_module: bool) -> tuple[str, list[str]]:
    """The file to execute, and its arguments."""
    name, as_python = words[0], (sys.executable, [sys.executable, *words])
    path = Path(name)
    if is_module or (path.suffix in _PYTHON_SUFFIXES and path.exists()):
        return as_python
    if found := shutil.which(name) or shutil.which(str(path.absolute())):
        return str(found), [*words]
    if not path.exists():
        raise InputError(
            f"{name} does not exist, here or on the PATH. "
            "Name a command, a Python script, or -m MODULE."
        )
    if path.is_file() and path.suffix:
        raise InputError(
            f"{name} is not executable. Name its interpreter first, as in `node app.js`."
        )
    return as_python


def _before(value: str, variable: str) -> str:
    return os.pathsep.join(filter(None, (value, os.environ.get(variable))))
