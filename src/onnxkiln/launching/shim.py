"""Builds the library of `c/` once, and gives the variables that preload it into a program.

Like `launch.py`, it imports little, except when it builds.
"""

# Importing pathlib would slow a short program.
# ruff: noqa: PTH100, PTH110, PTH111, PTH116, PTH120, PTH123, PTH208

from __future__ import annotations

import os
import stat
import sys

import xxhash

from onnxkiln.base.errors import KilnError, UnsupportedError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))


def preloading(options: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the settings that `c/settings.c` reads, and what goes before the loader's variables.

    Raises a KilnError, with the cause, where the library cannot be used.
    """
    if sys.platform != "linux":
        raise UnsupportedError("programs in other languages need Linux")
    if options.get("target", "auto") not in ("auto", "native") or options.get("providers"):
        raise UnsupportedError("programs in other languages can use only the native target")
    cache = cache_root(options.get("cache_dir"))
    folder, name = f"{cache}/exec", f"libonnxkiln-{os.uname().machine}-{_digest()}.so"
    library = f"{folder}/{name}"
    if not os.path.exists(library):
        _build(library, cache)
    statuses = [os.stat(path) for path in (cache, folder, library)]
    is_open = any(status.st_mode & stat.S_IWOTH for status in statuses[1:])
    if is_open or {status.st_uid for status in statuses} - {0, os.geteuid()}:
        raise KilnError(f"another user can write {cache}, and a cache holds executable code")
    settings = {
        "CACHE": cache,
        "PYTHON": sys.executable,
        "PATH": os.pathsep.join([*filter(None, sys.path), os.path.abspath(f"{HERE}/../..")]),
        "SCRIPTS": HERE,
        "THREADS": str(options.get("threads", 0)),
    }
    # A program that was built with AddressSanitizer would refuse to start after another library.
    loader = {"LD_PRELOAD": library, "ASAN_OPTIONS": "verify_asan_link_order=0"}
    if ":" in library:
        raise KilnError(f"the loader cannot take a path with a colon, such as {cache}")
    if " " in library:  # A space separates paths in LD_PRELOAD, but not in the search path.
        loader |= {"LD_PRELOAD": name, "LD_LIBRARY_PATH": folder}
    return settings, loader


def cache_root(given: str | None) -> str:
    """`Cache(given).root` on Linux, without the imports of that class."""
    usual = f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/onnxkiln"
    root = os.path.expanduser(given or os.environ.get("ONNXKILN_CACHE") or usual)
    return os.path.abspath("/nonexistent/onnxkiln" if root.startswith("~/") else root)


def _sources() -> list[str]:
    return [f"{HERE}/c/{name}" for name in sorted(os.listdir(f"{HERE}/c"))]


def _digest() -> str:
    """A digest of all that goes into the library."""
    state = xxhash.xxh3_64()
    others = "shim.py", "../exporting/c/ort_abi.h", "../compat/session_options.py"
    for path in (*_sources(), *(f"{HERE}/{name}" for name in others)):
        with open(path, "rb") as file:
            state.update(file.read())
    return state.hexdigest()


def _build(library: str, root: str) -> None:
    from onnxkiln.base.extras import require

    require("export", "ziglang")  # Before the slow imports, since a failure repeats at each start.
    from onnxkiln.store.cache import Cache

    if obstacle := Cache(root).obstacle():
        raise KilnError(f"the cache {root} is not writable: {obstacle}")
    import json
    import tempfile
    from pathlib import Path

    from onnxkiln.base.writing import draft
    from onnxkiln.compat.session_options import TUNING_ENTRIES
    from onnxkiln.exporting.linking import compile_library
    from onnxkiln.exporting.platforms import system_named

    arguments = [path for path in _sources() if path.endswith(".c")]
    arguments += ["-Wl,-Bsymbolic", "-ldl", "-lpthread"]
    arguments.append(f"-DTUNING_ENTRIES={','.join(map(json.dumps, TUNING_ENTRIES))}")
    target = f"{os.uname().machine}-{system_named('linux').zig_target}"
    Path(library).parent.mkdir(0o755, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="onnxkiln-") as work, draft(Path(library), []) as file:
        compile_library(arguments, target, Path(work), file)
        file.chmod(0o755)
