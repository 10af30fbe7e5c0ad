"""Writes the files that a user names as outputs.

An output never replaces an input. It appears whole or not at all, and nobody can read it who
cannot read its sources, or the file that it replaces.
"""

import os
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from onnxkiln.base.access import admit, readers_of
from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.system import remove_set_aside, replace_file, set_aside, sync

_command_inputs: ContextVar[tuple[Path, ...] | None] = ContextVar("command_inputs", default=None)


@contextmanager
def recording_inputs() -> Iterator[None]:
    """For one command. Each file given to `record_input` becomes a source of all that it writes."""
    token = _command_inputs.set(())
    try:
        yield
    finally:
        _command_inputs.reset(token)


def record_input(path: Path) -> None:
    if (known := _command_inputs.get()) is not None:
        _command_inputs.set((*known, path))


def check_outputs(paths: Iterable[Path], sources: Iterable[Path]) -> None:
    """Refuse outputs that must not be replaced. Call it before long work; `drafts` calls it too."""
    inputs = _inputs(sources)
    for path, status in _statuses(paths).items():
        if not stat.S_ISREG(status.st_mode):
            continue
        for source, other in inputs.items():
            if os.path.samestat(status, other):
                raise InputError(
                    f"the output {path} would replace the input {source}. Choose another output."
                )


def link_target(path: Path) -> Path:
    """The file that a link leads to, to write through it. A draft replaces the link itself."""
    return path.resolve() if path.is_symlink() and path.is_file() else path


@contextmanager
def draft(path: Path, sources: Sequence[Path], *, in_place: Path | None = None) -> Iterator[Path]:
    """Yield a file to write, which becomes `path` if the block raises nothing."""
    if path.is_char_device() or path.is_fifo():  # Such as /dev/stdout, which holds nothing to lose.
        with _reporting(path):
            yield path
        return
    with drafts([path], sources, in_place=in_place) as folder:
        yield folder / path.name


@contextmanager
def drafts(
    paths: Sequence[Path], sources: Sequence[Path], *, in_place: Path | None = None
) -> Iterator[Path]:
    """Yield a private folder in which to write files with the names of `paths`.

    If the block raises nothing, those that were written replace `paths`, all or none of them. An
    OSError becomes a KilnError.

    Args:
        paths: Files of one folder. The one that readers open first comes last.
        sources: The files that the content comes from.
        in_place: A source that may be replaced, because the output holds all that it does.
    """
    protected = [source for source in sources if source != in_place]
    check_outputs(paths, protected)
    folder = paths[-1].absolute().with_name(f".onnxkiln-{os.urandom(6).hex()}")
    with _reporting(paths[-1]):
        # On Windows, a file would keep the private folder's access list when it leaves.
        folder.mkdir(0o777 if sys.platform == "win32" else 0o700)
        try:
            yield folder
            moves = {folder / path.name: path for path in paths if (folder / path.name).exists()}
            check_outputs(moves.values(), protected)
            for new, path in moves.items():
                if path.exists() and not path.is_file():
                    raise KilnError(f"cannot write {path}: it is not a regular file")
                sync(new)
                limit_access(new, path, sources)
            replace_all(moves)
        finally:
            _remove_folder(folder)


def limit_access(new: Path, path: Path, sources: Iterable[Path]) -> None:
    """Close a file or folder that is to replace `path` to whoever may not read that or a source.

    One that is made from memory, and replaces nothing, keeps the mode that the umask gave it.
    """
    if limits := list(_inputs([*sources, path])):
        admit(new, readers_of(limits, path))


def replace_all(moves: Mapping[Path, Path]) -> None:
    """Rename new files or folders over old ones. An old one never meets a new one."""
    if len(moves) == 1 and not any(path.is_dir() for path in (*moves, *moves.values())):
        replace_file(*next(iter(moves.items())))
        return
    asides = []
    with ExitStack() as undo:
        for path in reversed([*moves.values()]):
            if os.path.lexists(path):
                asides.append(set_aside(path))
                undo.callback(asides[-1].replace, path)
        for new, path in moves.items():
            new.replace(path)
            undo.callback(path.replace, new)
        undo.pop_all()
    for folder in filter(Path.is_dir, asides):
        _remove_folder(folder)
    for path in moves.values():
        remove_set_aside(path)


def _remove_folder(folder: Path) -> None:
    import shutil  # A warm start does not need it.

    shutil.rmtree(folder, ignore_errors=True)


def _inputs(sources: Iterable[Path]) -> dict[Path, os.stat_result]:
    """A pipe or a terminal is left out, since its mode says nothing about what came through it."""
    found = _statuses([*sources, *(_command_inputs.get() or ())]).items()
    return {path: status for path, status in found if path.is_file() or path.is_dir()}


def _statuses(paths: Iterable[Path]) -> dict[Path, os.stat_result]:
    """The status of those that exist, with links followed."""
    found = {}
    for path in paths:
        with suppress(OSError, ValueError):
            found[path] = path.stat()
    return found


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KilnError(f"cannot write {path}: {error.strerror or error}") from error
