"""Which builds of this package and of its libraries are installed."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import xxhash

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("llvmlite", "onnxruntime")
_NO_PART_IN_PREPARING = frozenset(
    ["__pycache__", "cli", "compat", "exporting", "launching", "serving", "tasks", "tools"]
)
_READING, _CHUNK = os.O_RDONLY | getattr(os, "O_BINARY", 0), 2**16


@functools.cache
def code_digest() -> str:
    """A digest of this package's files, so that an upgrade or an edit invalidates the cache."""
    from onnxkiln import __version__

    state = xxhash.xxh3_128(__version__.encode())
    # The version alone has to do where only bytecode was installed.
    for part in _sources(str(_PACKAGE)) if _has_sources() else ():
        state.update(part)
    return state.hexdigest()


def other_release() -> str:
    """For messages: what built code whose digest differs from ours."""
    if _has_sources():
        return "another release of onnxkiln"
    return "a release of onnxkiln that this copy, having no .py files, cannot tell from its own"


@functools.cache
def library_versions() -> list[str]:
    """Name the installed builds from their folders; importing them would take far longer."""
    found: dict[str, list[str]] = {}
    for folder in filter(None, sys.path):
        try:
            names = [name for name in os.listdir(folder) if name.endswith(".dist-info")]  # noqa: PTH208
        except OSError:
            continue
        for library in _LIBRARIES:
            if builds := sorted(name for name in names if name.startswith(library)):
                found.setdefault(library, builds)
    return sorted(build for builds in found.values() for build in builds)


def _has_sources() -> bool:
    return (_PACKAGE / "__init__.py").is_file()


def _sources(folder: str) -> Iterator[bytes]:
    """The name and content of each module and data file."""
    for found in sorted(os.scandir(folder), key=lambda found: found.name):
        if found.name in _NO_PART_IN_PREPARING or found.name.startswith("."):
            continue
        if found.is_dir():
            yield from _sources(found.path)
        elif not found.name.endswith(".pyc"):
            yield found.name.encode(errors="replace") + b"\0"
            descriptor = os.open(found.path, _READING)  # A file object would double the time.
            try:
                while chunk := os.read(descriptor, _CHUNK):
                    yield chunk
            finally:
                os.close(descriptor)
