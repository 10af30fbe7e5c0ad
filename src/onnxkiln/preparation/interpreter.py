"""Says whether this Python installation has what preparing needs."""

import importlib.util
import sys

from onnxkiln.base.system import python_executable

# Without llvmlite there is still the ort target.
_NEEDED = ("filelock", "onnx", "onnx_ir", "onnxruntime")


def obstacle_to_preparing() -> str | None:
    if python_executable() is None:
        return "this program has no Python interpreter to prepare it with"
    if all(map(_is_installed, _NEEDED)):
        return None
    missing = " ".join(
        name.replace("_", "-") for name in (*_NEEDED, "llvmlite") if not _is_installed(name)
    )
    return f"preparing needs packages that are missing (`pip install {missing}`)"


def _is_installed(name: str) -> bool:
    return sys.modules.get(name) is not None or importlib.util.find_spec(name) is not None
