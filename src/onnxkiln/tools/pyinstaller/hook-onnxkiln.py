"""PyInstaller's hook for this package."""

import importlib.util
from pathlib import Path

import onnxkiln

_PACKAGE = Path(onnxkiln.__file__).parent
_FILES = [
    path.relative_to(_PACKAGE.parent)
    for path in _PACKAGE.rglob("*")
    if path.is_file() and path.suffix != ".pyc"
]

# Stored code runs only on the release that made it, which is known by a digest of these files.
datas = [(str(_PACKAGE.parent / path), str(path.parent)) for path in _FILES]

# These are imported by name.
hiddenimports = [
    ".".join(path.with_suffix("").parts).removesuffix(".__init__")
    for path in _FILES
    if path.suffix == ".py" and path.parts[1] in ("engine", "targets")
]
if importlib.util.find_spec("onnxruntime"):
    hiddenimports.append("onnxruntime")
