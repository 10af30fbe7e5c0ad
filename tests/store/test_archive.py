import struct

import pytest

from onnxkiln import ModelError
from onnxkiln.store.archive import Archive, write_archive
from onnxkiln.store.files import BufferFiles


def archive_of(tmp_path, **files):
    views = {name: memoryview(data) for name, data in files.items()}
    write_archive(tmp_path / "a.kiln", {"note": 1}, {"part": BufferFiles(views)})
    return bytearray((tmp_path / "a.kiln").read_bytes())


def read(data):
    archive = Archive(memoryview(data), "a.kiln")
    files = archive.files("part")
    return archive.content, {name: bytes(files.view(name)) for name in files.names}


def test_sections_come_back_aligned(tmp_path):
    files = {"odd": b"first", "empty": b"", "deep/er": b"second"}
    data = archive_of(tmp_path, **files)
    assert read(data) == ({"note": 1}, files)
    assert data.index(b"first") % 4096 == data.index(b"second") % 4096 == 0


def test_no_cut_or_changed_byte_gives_other_content(tmp_path):
    data = archive_of(tmp_path, one=b"first")
    sound = read(data)
    for at in [*range(300), *range(len(data) - 6, len(data))]:
        with pytest.raises(ModelError, match=r"a\.kiln"):
            read(data[:at])
        changed = data.copy()
        changed[at] ^= 0x41
        try:
            assert read(changed) == sound  # Padding.
        except ModelError as error:
            assert "a.kiln" in str(error)


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    data = archive_of(tmp_path, one=b"first")
    struct.pack_into("<I", data, 8, 3)
    with pytest.raises(ModelError, match=r"format version 3.*Upgrade"):
        read(data)


@pytest.mark.parametrize("name", ["../up", "/absolute", "a/../../up", "C:/drive"])
def test_a_section_cannot_name_a_place_outside(tmp_path, name):
    with pytest.raises(ModelError, match="bad section"):
        read(archive_of(tmp_path, **{name: b"x"}))
