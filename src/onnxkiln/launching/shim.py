"""Builds the library of `c/` once, and gives the variables that preload it into a program."""

import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxkiln.base.errors import KilnError, UnsupportedError
from onnxkiln.store.cache import Cache
from onnxkiln.store.digests import digest_of_json
from onnxkiln.store.release import code_digest, digest_of_sources

_HERE = Path(__file__).parent
_NO_PART_IN_AN_EXPORT = ("wait", "threads", "cache_dir", "require_device")


def preloading(options: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, str]]:
    """Return the settings that `c/settings.c` reads, and what goes before the loader's variables.

    Raises a KilnError, with the cause, where the library cannot be used.
    """
    if sys.platform != "linux":
        raise UnsupportedError("programs in other languages need Linux")
    if options.get("target", "auto") not in ("auto", "native") or options.get("providers"):
        raise UnsupportedError("programs in other languages can use only the native target")
    cache = Cache(options.get("cache_dir"))
    if not cache.trusted:
        raise KilnError(f"the cache {cache.root} belongs to another user")
    sources = digest_of_sources(_HERE, _HERE.with_name("exporting"))
    library = cache.root / "exec" / f"libonnxkiln-{os.uname().machine}-{sources}.so"
    if not library.exists():
        _build(library, cache)
    chosen = {name: value for name, value in options.items() if name not in _NO_PART_IN_AN_EXPORT}
    cpu = os.environ.get("ONNXKILN_CPU")
    settings = {
        "CACHE": str(cache.root),
        "VARIANT": digest_of_json([_without_defaults(chosen), cpu, sources, code_digest()]),
        "PYTHON": sys.executable,
        "PATH": json.dumps([*filter(None, sys.path), str(_HERE.parents[1])]),
        "SCRIPTS": str(_HERE),
        "WAIT": str(int(options["wait"])),
        "THREADS": str(options.get("threads") or 0),
    }
    # A program that was built with AddressSanitizer would refuse to start after another library.
    loader = {"LD_PRELOAD": str(library), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    if ":" in str(library):
        raise KilnError(f"the loader cannot take a path with a colon, such as {cache.root}")
    if " " in str(library):  # A space separates paths in LD_PRELOAD, but not in the search path.
        loader |= {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}
    return settings, loader


def _without_defaults(options: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The same options must give the same digest, whether or not the defaults were spelled out."""
    defaults = ("auto", "f32", "keep", ())
    return sorted((name, value) for name, value in options.items() if value not in defaults)


def _build(library: Path, cache: Cache) -> None:
    from importlib.util import find_spec

    if find_spec("ziglang") is None:  # Checked before the slow imports, since it happens each time.
        raise UnsupportedError("other languages need `pip install 'onnxkiln[export]'`")
    if obstacle := cache.obstacle():
        raise KilnError(f"the cache {cache.root} is not writable: {obstacle}")
    import tempfile

    from onnxkiln.base.writing import draft
    from onnxkiln.compat.session_options import TUNING_ENTRIES
    from onnxkiln.exporting.linking import compile_library
    from onnxkiln.exporting.platforms import system_named

    arguments = [*map(str, sorted(_HERE.glob("c/*.c"))), "-Wl,-Bsymbolic", "-ldl", "-lpthread"]
    arguments.append(f"-DTUNING_ENTRIES={','.join(map(json.dumps, TUNING_ENTRIES))}")
    target = f"{os.uname().machine}-{system_named('linux').zig_target}"
    library.parent.mkdir(0o755, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="onnxkiln-") as work, draft(library, []) as file:
        compile_library(arguments, target, Path(work), file)
        file.chmod(0o755)
