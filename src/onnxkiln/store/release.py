"""Which builds of this package and of its libraries are installed."""

import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from onnxkiln.store.digests import digest_of

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("llvmlite", "onnxruntime")
_NO_PART_IN_PREPARING = {"__pycache__", "cli", "serving", "tools"}


@functools.cache
def code_digest() -> str:
    """A digest of this package's files, so that an upgrade or an edit never meets old results."""
    from onnxkiln import __version__

    # The version alone has to do where only bytecode was installed.
    sources = _sources(str(_PACKAGE)) if _has_sources() else ()
    return digest_of(b"\0".join([__version__.encode(), *sources]))


def other_release() -> str:
    """Name the maker of code whose digest is not ours."""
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
            with open(found, "rb", buffering=0) as file:  # noqa: PTH123 (it is quicker)
                yield os.fsencode(found.name) + b"\0" + file.read()
