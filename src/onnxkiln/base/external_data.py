"""Decides which files a model may read its weights from.

A model comes from a stranger, and its weights can be read out through its outputs. So its external
data must lie in its own folder, also after following symbolic links.
"""

import os
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from onnxkiln.base.errors import ModelError
from onnxkiln.base.system import local_name

_HUB_REPOSITORIES = ("models--", "datasets--", "spaces--")
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"


def data_file(model: Path, location: str) -> Path:
    """The file that a model means by `location`. Raises ModelError if it is out of bounds."""
    check_location(location, str(model))
    path = model.parent / local_name(location)
    real = _real(path)
    if not any(map(real.is_relative_to, _allowed_folders(model))):
        raise ModelError(
            f'{model} has the external data location "{location}", which is refused: a symbolic '
            "link leads from it out of the model's folder. If you trust the model, put a copy or "
            "a hard link in its place."
        )
    return path


def check_location(location: str, label: str) -> None:
    if not stays_inside(location):
        raise ModelError(
            f'{label} has the external data location "{location}", which is refused: a '
            'location must not be absolute, nor climb outside the model\'s folder with ".."'
        )


def stays_inside(name: str) -> bool:
    """Say whether a path is relative and never climbs, under any system's rules."""
    path = PureWindowsPath(name)  # It splits at both kinds of slash.
    return bool(path.parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def _allowed_folders(model: Path) -> Iterator[Path]:
    """ONNX Runtime allows the first two: where the model was named, and where a link to it leads.

    Hugging Face's cache keeps the files in a repository's `blobs`, or in subfolders of a `blobs`
    that all repositories share. A link in the place of either is not followed.
    """
    yield (named := _real(model.parent))
    yield (real := _real(model).parent)
    for folder in (*named.parents, real):
        if folder.name in ("snapshots", "blobs") and folder.parent.name.startswith(
            _HUB_REPOSITORIES
        ):
            yield folder.parent / "blobs"
            yield folder.parent.parent / "blobs"
    if (real.parent / _SHARED_BLOBS_MARKER).is_file():
        yield real.parent


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, it raises nothing for a loop of links."""
    return Path(os.path.realpath(path))
