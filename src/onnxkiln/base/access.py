"""Who may read what is made from a user's files: nobody who cannot read all of them.

On Windows, a file gets the access list of its folder, and nothing here has an effect.
"""

import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_READ, _ENTER = 0o044, 0o011  # The bits of the group and of others.


class Readers(NamedTuple):
    mask: int  # The bits of a mode that may be set.
    group: int | None = None  # The group that the mask's middle bits are meant for.


OWNER, EVERYONE = Readers(0o700), Readers(0o777)


def readers_of(sources: Sequence[Path], place: Path) -> Readers:
    """Who may read a file or folder at `place` that is made from `sources`.

    Without sources, as for a model in memory, or if one has gone, that is only the owner.
    """
    if sys.platform == "win32":
        return EVERYONE
    try:
        groups = {group for source in sources for group in _groups_admitted(source, place)}
    except (OSError, ValueError):
        return OWNER
    if not sources or None in groups or len(groups) > 1:
        return OWNER
    return Readers(0o770, groups.pop()) if groups else EVERYONE


def admit(path: Path, readers: Readers, mode: int | None = None) -> None:
    """Give a file or folder as much of `mode` as `readers` allows. By default it is its own."""
    if sys.platform == "win32":
        return
    status = path.stat()
    if readers.group is not None and readers.group != status.st_gid:
        try:
            path.chmod(status.st_mode & ~stat.S_IRWXG)
            os.chown(path, -1, readers.group)
        except OSError:  # This user is no member of that group.
            readers = OWNER
    with suppress(PermissionError):  # File systems such as FAT have no modes.
        path.chmod((status.st_mode if mode is None else mode) & readers.mask)


def _groups_admitted(source: Path, place: Path) -> Iterator[int | None]:
    """For the file and each folder above it that keeps others out, the group that it lets in.

    A folder that holds `place` too protects both alike, and does not count.
    """
    path, inside = os.path.realpath(source), os.path.realpath(place.parent) + os.sep
    needed = _READ
    while not inside.startswith(path.rstrip(os.sep) + os.sep):
        status = os.stat(path)  # noqa: PTH116 (it is quicker)
        if status.st_mode & needed != needed:
            admits_group = status.st_mode & needed & stat.S_IRWXG and not _has_access_list(path)
            yield status.st_gid if admits_group else None
        path, needed = os.path.dirname(path), _ENTER  # noqa: PTH120


def _has_access_list(path: str) -> bool:
    """With a POSIX access list, the group's bits only limit what the list grants."""
    if sys.platform == "linux":
        with suppress(OSError):
            return "system.posix_acl_access" in os.listxattr(path)
    return False
