"""Runs Windows programs under Wine, as .ci/windows-setup installs it."""

import os
import subprocess
from pathlib import Path

import pytest

import onnxkiln

TOOLS = Path(os.environ.get("ONNXKILN_TEST_TOOLS") or Path.home() / ".cache/onnxkiln-test-tools")
WINDOWS = TOOLS / "windows"
ROOT = Path(__file__).parents[2]


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def wine(program, *arguments, cwd=ROOT, **environment):
    """Run a program with no network, and return its exit status and all that it printed."""
    if not (WINDOWS / "complete").exists():
        pytest.skip("run .ci/windows-setup first")
    settings = {
        "PATH": os.environ["PATH"],
        "HOME": str(Path.home()),
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(WINDOWS / "prefix"),
        "WINEDEBUG": "-all",
        # Importing ONNX Runtime aborts in Wine's wbemprox.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree,mshtml,wbemprox,winedbg.exe=d",
        "WINEPATH": windows_path(WINDOWS / "python/Library/bin"),
        "PYTHONPATH": windows_path(Path(onnxkiln.__file__).parents[1]),
        "PYTHONUTF8": "1",
        "ORT_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }
    done = subprocess.run(
        ["unshare", "-n", "/usr/lib/wine/wine64", program, *map(str, arguments)],
        cwd=cwd,
        env=settings | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return done.returncode, done.stdout


def windows_python(*arguments, **options):
    return wine(WINDOWS / "python/python.exe", *arguments, **options)
