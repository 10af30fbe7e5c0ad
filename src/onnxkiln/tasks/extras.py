"""Imports the libraries that come with an extra, and says what to install if one is missing."""

import importlib
from typing import Any

from onnxkiln.base.errors import KilnError

_EXTRAS = {"av": "audio", "ijson": "tables", "pyarrow": "tables", "safetensors": "embed"}


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0]
        extra = _EXTRAS.get(package, "generate")
        raise KilnError(f'this needs {package}: pip install "onnxkiln[{extra}]"') from error
