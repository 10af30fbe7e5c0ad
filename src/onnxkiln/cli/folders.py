"""Opens a model's folder for the commands that take text or audio."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

from typer import Argument, Option

from onnxkiln.base.writing import record_input
from onnxkiln.cli.arguments import LoadOptions
from onnxkiln.cli.printing import progress_bar

if TYPE_CHECKING:
    from onnxkiln.tasks.folder import ModelFolder

T = TypeVar("T")

Folder = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="An export folder, owner/repo[/folder] on the hub, or an .onnx or .kiln file in one.",
    ),
]
Pooling = Annotated[
    Literal["mean", "cls", "last", "max"] | None,
    Option(help="How an embedder pools its tokens' vectors. By default, as its folder says."),
]


def open_folder(
    model: str,
    options: LoadOptions,
    files_of: Callable[["ModelFolder"], Iterable[str | None]],
    open_model: Callable[..., T],
) -> T:
    """Say which files are used, download them, and open them with `open_model`."""
    from onnxkiln.runtime.lookup.origin import paths_of
    from onnxkiln.store.cache import Cache
    from onnxkiln.tasks.folder import ModelFolder

    folder = ModelFolder(model, options["cache_dir"])
    files = [file for file in files_of(folder) if file]
    if folder.has_alternatives:
        names = " and ".join(os.path.basename(file) for file in files)  # noqa: PTH119
        print(f"Using {names} of {model}", file=sys.stderr)
    cache = Cache(options["cache_dir"])
    for path in (*folder.paths, *(path for file in files for path in paths_of(file, cache))):
        record_input(Path(path))
    with progress_bar("Preparing") as progress:
        return open_model(folder, progress=progress, **options)
