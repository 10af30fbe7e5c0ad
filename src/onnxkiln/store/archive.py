"""The container of a .kiln file: an index, then sections.

Every later release must go on reading each version of it. docs/deploying.md has the layout.
"""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash

from onnxkiln.base.errors import ModelError
from onnxkiln.base.external_data import stays_inside
from onnxkiln.store.digests import CHUNK, digest_of, digest_of_json, seal, unseal
from onnxkiln.store.files import BufferFiles, Files, OpenFile

MAGIC = b"\x89KILN\r\n\x1a"
VERSION = 2

_HEADER = struct.Struct("<8sII")  # The magic, the version and the length of the index.
_ALIGNMENT = 4096


class Archive:
    """An archive whose index is sound, and whose sections are all there. They may be damaged."""

    def __init__(self, data: memoryview | OpenFile, label: str) -> None:
        self._data, self._label = data, label
        header = data[: _HEADER.size]
        if not is_archive(header) or len(header) < _HEADER.size:
            raise self.damaged("it does not start with the header of one")
        _, version, length = _HEADER.unpack(header)
        if not 1 <= version <= VERSION:
            raise ModelError(
                f"{label} has format version {version}, and this onnxkiln reads versions 1 "
                f"to {VERSION}. Upgrade onnxkiln."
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
                if not (part and stays_inside(inside)) or not all(map(_is_size, (offset, size))):
                    raise ValueError(f'it has a bad section, "{name}"')
                if size and self._start + offset + size > len(data):
                    raise ValueError("it is cut off")
            if sum(size for _, size, _ in self._sections.values()) > len(data):
                raise ValueError("its sections overlap")
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise self.damaged(str(error)) from None

    def names(self, part: str) -> list[str]:
        """Of the sections whose names start with `part/`, the rest of each name."""
        return [name.partition("/")[2] for name in self._sections if name.startswith(f"{part}/")]

    def read(self, part: str, name: str) -> Iterator[bytes | memoryview]:
        """Yield a section in chunks, and raise after the last one if it is damaged."""
        offset, size, digest = self._sections[f"{part}/{name}"]
        state, end = xxhash.xxh3_128(), self._start + offset + size
        for start in range(end - size, end, CHUNK):
            chunk = self._data[start : min(start + CHUNK, end)]
            state.update(chunk)
            yield chunk
        if state.hexdigest() != digest:
            raise self.damaged(f"the checksum of {part}/{name} is wrong")

    def files(self, part: str) -> BufferFiles:
        """Give those sections in memory, verified."""
        return BufferFiles({name: b"".join(self.read(part, name)) for name in self.names(part)})

    def digest_of_part(self, part: str) -> str:
        """Give one digest for those sections' contents, in their order."""
        return digest_of_json([self._sections[f"{part}/{name}"][2] for name in self.names(part)])

    def verify(self, part: str) -> None:
        """Read those sections, and raise if one has changed."""
        for name in self.names(part):
            for _ in self.read(part, name):
                pass

    def damaged(self, why: str) -> ModelError:
        if isinstance(self._data, OpenFile) and self._data.was_written():
            return ModelError(f"{self._label} has changed since it was opened. Load it again.")
        return ModelError(
            f"{self._label} is not a sound .kiln file: {why}. Copy or prepare it again."
        )


def is_archive(data: bytes | memoryview) -> bool:
    return data[: len(MAGIC)] == MAGIC


def write_archive(path: Path, content: Mapping[str, Any], parts: Mapping[str, Files]) -> None:
    views = {
        f"{part}/{name}": files.view(name) for part, files in parts.items() for name in files.names
    }
    sections, offset = {}, 0
    for name, view in views.items():
        sections[name] = [offset, len(view), digest_of(view)]
        offset = _aligned(offset + len(view))
    index = seal({"content": content, "sections": sections})
    with path.open("wb") as file:
        written = file.write(_HEADER.pack(MAGIC, VERSION, len(index)) + index)
        for view in views.values():
            written += file.write(bytes(_aligned(written) - written))
            written += file.write(view)


def _is_size(number: object) -> bool:
    return isinstance(number, int) and number >= 0


def _aligned(offset: int) -> int:
    return -(-offset // _ALIGNMENT) * _ALIGNMENT
