"""Starts a fresh interpreter on one of our modules, and says what it would lack to prepare."""

import importlib.util
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxkiln.base.errors import KilnError
from onnxkiln.base.system import python_executable

# Without llvmlite there is still the ort target.
_NEEDED = ("filelock", "onnx", "onnx_ir", "onnxruntime")

# That gives it a tenth of a busy core. At the lowest priority, a busy server would starve it.
_NICER = 10


def obstacle_to_preparing() -> str | None:
    if python_executable() is None:
        return "this program has no Python interpreter to prepare it with"
    if all(map(_is_installed, _NEEDED)):
        return None
    missing = " ".join(
        name.replace("_", "-") for name in (*_NEEDED, "llvmlite") if not _is_installed(name)
    )
    return f"preparing needs packages that are missing (`pip install {missing}`)"


def start_module(
    name: str, *arguments: str, utf8: bool = True, **streams: Any
) -> "subprocess.Popen[bytes]":
    """It finds the same packages as this process, wherever those are. `streams` go to Popen."""
    python = str(python_executable())
    search = [*(path for path in sys.path if path), Path(__file__).parents[2]]
    flags = ["-P", "-X", f"utf8={int(utf8)}", "-X", "faulthandler"]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, search)), "PYTHONWARNINGS": ""}
    try:
        return subprocess.Popen(
            [python, *flags, "-m", name, *arguments], env=os.environ | environment, **streams
        )
    except OSError as error:
        raise KilnError(f"cannot start {python} to prepare the model: {error.strerror}") from error


def start_detached(name: str, **streams: Any) -> "subprocess.Popen[bytes]":
    """Start a module at low priority, where our terminal's signals and our exit do not reach it."""
    streams |= {"stderr": subprocess.DEVNULL, "utf8": bool(sys.flags.utf8_mode)}
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.BELOW_NORMAL_PRIORITY_CLASS
        return start_module(name, creationflags=flags, **streams)
    # Not a session of its own: Linux shares the CPU evenly between sessions, however nice they are.
    process = start_module(name, process_group=0, **streams)
    with suppress(OSError):  # It has ended already.
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICER
        os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
    return process


def _is_installed(name: str) -> bool:
    return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None
