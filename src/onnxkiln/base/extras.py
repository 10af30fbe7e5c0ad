"""The libraries that come with an extra, and the error that says what to install."""

from __future__ import annotations

import importlib
from importlib.util import find_spec

from onnxkiln.base.errors import UnsupportedError

TYPE_CHECKING = False  # `exec` may run this before a program, so it does without typing.
if TYPE_CHECKING:
    from typing import Any

# The modules of each extra. One that several extras bring counts for the first.
MODULES = {
    "generate": ("jinja2", "llguidance", "tokenizers"),
    "embed": ("safetensors",),
    "audio": ("av",),
    "tables": ("ijson", "pyarrow"),
    "export": ("wasmtime", "ziglang"),
    "ray": ("pandas", "pyarrow", "ray"),
    "serve": (
        "httptools",
        "orjson",
        "prometheus_client",
        "pydantic",
        "python_multipart",
        "starlette",
        "uvicorn",
    ),
}


def library(name: str) -> Any:
    """Import a module that comes with an extra."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        extra = next(extra for extra, modules in MODULES.items() if package in modules)
        raise _missing(extra, [package]) from error


def require(extra: str, *modules: str) -> None:
    """Check that an extra is installed, or only these modules of it, without importing any."""
    if missing := [name for name in modules or MODULES[extra] if find_spec(name) is None]:
        raise _missing(extra, missing)


def _missing(extra: str, modules: list[str]) -> UnsupportedError:
    return UnsupportedError(f'this needs {", ".join(modules)}: pip install "onnxkiln[{extra}]"')
