"""The container of a .kiln file: an index, then sections that can be used where they lie.

This layout is version 1, and every later release must go on reading it. docs/deploying.md has it.
"""

import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxkiln.base.errors import ModelError
from onnxkiln.base.system import replace_file, sync
from onnxkiln.store.digests import digest_of, digest_of_json, seal, unseal
from onnxkiln.store.files import BufferFiles, Container, Files, stays_inside

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 1

_HEADER = struct.Struct("<8sII")  # The magic, the version and the length of the index.
_ALIGNMENT = 4096


class Archive:
    """An archive whose index is sound, and whose sections are all there. They may be damaged."""

    def __init__(self, data: memoryview, label: str) -> None:
        self._data, self._label = data, label
        if not is_archive(data) or len(data) < _HEADER.size:
            raise self.damaged("it does not start with the header of one")
        _, version, length = _HEADER.unpack_from(data)
        if version != VERSION:
            raise ModelError(
                f"{label} has format version {version}, and this onnxkiln reads only version "
                f"{VERSION}. Upgrade onnxkiln."
            )
        text = bytes(data[_HEADER.size : _HEADER.size + length])
        self.digest = digest_of(text)  # The index has the sections' digests, so it covers all.
        self._start = _aligned(_HEADER.size + length)
        try:
            if len(text) < length:
                raise ValueError("it is cut off")
            index = unseal(text)
            self.content: Mapping[str, Any] = index["content"]
            self._sections: dict[str, list[Any]] = index["sections"]
            for name, (offset, size, _) in self._sections.items():
                part, _, inside = name.partition("/")
                if not (part and stays_inside(inside)) or min(offset, size) < 0:
                    raise ValueError(f'it has a bad section, "{name}"')
                if len(self._view(name)) < size:
                    raise ValueError("it is cut off")
            if sum(size for _, size, _ in self._sections.values()) > len(data):
                raise ValueError("its sections overlap")
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise self.damaged(str(error)) from None

    def files(self, part: str, on_disk: Container | None = None) -> BufferFiles:
        """Give the sections whose names start with `part/`. `on_disk` is the archive's file."""
        names = self._names(part)
        starts = {name: self._start + self._sections[f"{part}/{name}"][0] for name in names}
        views = {name: self._view(f"{part}/{name}") for name in names}
        return BufferFiles(views, on_disk and on_disk._replace(starts=starts))

    def digest_of_part(self, part: str) -> str:
        """Give one digest for those sections' contents, in their order."""
        return digest_of_json([self._sections[f"{part}/{name}"][2] for name in self._names(part)])

    def verify(self, part: str) -> None:
        """Read those sections, and raise if one has changed."""
        for name in self._names(part):
            if digest_of(self._view(f"{part}/{name}")) != self._sections[f"{part}/{name}"][2]:
                raise self.damaged(f"the checksum of {part}/{name} is wrong")

    def damaged(self, why: str) -> ModelError:
        return ModelError(
            f"{self._label} is not a sound .kiln file: {why}. Copy or prepare it again."
        )

    def _names(self, part: str) -> list[str]:
        return [name.partition("/")[2] for name in self._sections if name.startswith(f"{part}/")]

    def _view(self, name: str) -> memoryview:
        offset, size, _ = self._sections[name]
        return self._data[self._start + offset : self._start + offset + size]


def is_archive(data: memoryview) -> bool:
    return data[: len(MAGIC)] == MAGIC


def write_archive(path: Path, content: Mapping[str, Any], parts: Mapping[str, Files]) -> None:
    """Write beside `path`, then rename: a process that has the old file mapped keeps it."""
    views = {
        f"{part}/{name}": files.view(name) for part, files in parts.items() for name in files.names
    }
    sections, offset = {}, 0
    for name, view in views.items():
        sections[name] = [offset, len(view), digest_of(view)]
        offset = _aligned(offset + len(view))
    index = seal({"content": content, "sections": sections})
    partial = path.with_name(f".{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(_HEADER.pack(MAGIC, VERSION, len(index)) + index)
            for view in views.values():
                file.write(bytes(_aligned(file.tell()) - file.tell()))
                file.write(view)
        sync(partial)
        replace_file(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT
