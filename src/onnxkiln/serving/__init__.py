"""The HTTP server and the Ray adapter."""

from importlib.util import find_spec

from onnxkiln.base.errors import KilnError

_MODULES = {
    "serve": (
        "starlette",
        "uvicorn",
        "orjson",
        "prometheus_client",
        "pydantic",
        "python_multipart",
    ),
    "ray": ("ray", "pyarrow", "pandas"),
}


def require_extra(extra: str) -> None:
    """Say what to install if the packages of an extra are missing."""
    missing = [module for module in _MODULES[extra] if find_spec(module) is None]
    if missing:
        raise KilnError(
            f'this needs the "{extra}" extra, and {", ".join(missing)} cannot be found. '
            f'Install it with: pip install "onnxkiln[{extra}]"'
        )
