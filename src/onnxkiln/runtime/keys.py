"""The cache's key: everything that decides what preparing makes, except the CPU or device.

Those are the target's facts. They are kept in the entry, because near misses can be hits.
"""

import functools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from onnxkiln.base.options import Options, encode_options
from onnxkiln.store.digests import digest_of, digest_of_json

_LIBRARIES = ("llvmlite", "onnxruntime")
_NO_PART_IN_PREPARING = {"__pycache__", "cli", "serving", "tools"}


def entry_key(source_digest: str, options: Options, targets: Sequence[str]) -> str:
    return digest_of_json(
        [source_digest, options_digest(options), targets, code_digest(), library_versions()]
    )


def options_digest(options: Options) -> str:
    fields, sample_values = encode_options(options)
    for name in ("target", "cpu", "require_device"):
        del fields[name]
    return digest_of_json([fields, digest_of(sample_values)])


@functools.cache
def code_digest() -> str:
    """A digest of this package's code, so that an upgrade or an edit never meets old results."""
    package = Path(__file__).parents[1]
    from onnxkiln import __version__

    # The version alone has to do where only bytecode was installed.
    sources = _sources(str(package)) if package.is_dir() else ()
    return digest_of(b"\0".join([__version__.encode(), *sources]))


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


def _sources(folder: str) -> Iterator[bytes]:
    for found in sorted(os.scandir(folder), key=lambda found: found.name):
        if found.name.endswith(".py"):
            with open(found, "rb", buffering=0) as file:  # noqa: PTH123 (it is quicker)
                yield file.read()
        elif found.name not in _NO_PART_IN_PREPARING and found.is_dir():
            yield from _sources(found.path)
