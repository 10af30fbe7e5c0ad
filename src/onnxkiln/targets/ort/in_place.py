"""Lets ONNX Runtime map a model's weights from inside a .kiln file, instead of from a copy."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from onnxkiln.store.files import Files

T = TypeVar("T")

_DATA_FOLDER = "session.model_external_initializers_file_folder_path"


def open_in_place(
    files: Files, name: str, new_options: Callable[[], Any], open_: Callable[[Path | bytes, Any], T]
) -> T:
    """Call `open_` with the model `name` and fresh SessionOptions that lead to its weights."""
    container = files.container
    # ONNX Runtime opens the file by its path, where another release may have been put by now.
    if container is not None and container.is_unchanged():
        from onnxkiln.graph.io.locations import relocate

        options = new_options()
        options.add_session_config_entry(_DATA_FOLDER, str(container.path.parent))
        session = open_(relocate(files.view(name), container.path.name, container.starts), options)
        if container.is_unchanged():
            return session
    return open_(files.folder() / name, new_options())
