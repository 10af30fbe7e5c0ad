"""Outputs replace no input, appear whole or not at all, and are as private as their sources."""

import os
import sys
from pathlib import Path

import pytest

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.writing import draft, drafts, record_input, recording_inputs

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def write(path, sources, **options):
    with draft(path, sources, **options) as file:
        file.write_text("new")


@pytest.fixture
def source(tmp_path):
    before = os.umask(0o022)
    (tmp_path / "source").write_text("source")
    yield tmp_path / "source"
    os.umask(before)


@posix
@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_not_replaced_under_another_name(source, link):
    link(source, other := source.with_name("other"))
    for output, read in ((source, other), (other, source), (source, source)):
        with pytest.raises(InputError, match="would replace the input"):
            write(output, [read])
    assert contents(source.parent) == {"source": "source", "other": "source"}


def test_a_file_that_a_command_read_is_an_input_until_the_command_ends(source):
    with recording_inputs(), pytest.raises(InputError, match="would replace the input"):
        record_input(source)
        write(source, [])
    write(source, [])
    assert source.read_text() == "new"


def test_a_source_can_be_updated_in_place(source):
    write(source, [source], in_place=source)
    assert contents(source.parent) == {"source": "new"}


def test_a_failed_write_keeps_the_earlier_file(source):
    with pytest.raises(KilnError, match=r"cannot write .*No space"), draft(source, []) as file:
        file.write_text("half")
        raise OSError(28, "No space left on device")
    assert contents(source.parent) == {"source": "source"}


def test_files_that_belong_together_are_replaced_together(tmp_path, monkeypatch):
    paths = [tmp_path / name for name in ("added", "weights", "model")]
    for path in paths[1:]:
        path.write_text("old")

    def write_all():
        with drafts(paths, []) as folder:
            for path in paths:
                (folder / path.name).write_text("new")

    def failing(new, path):
        if new.name == "model":
            raise OSError(5, "Input/output error")
        new.rename(path)

    with monkeypatch.context() as patched, pytest.raises(KilnError, match="Input/output"):
        patched.setattr(Path, "replace", failing)
        write_all()
    assert contents(tmp_path) == {"weights": "old", "model": "old"}
    write_all()
    assert contents(tmp_path) == {"added": "new", "weights": "new", "model": "new"}


@posix
@pytest.mark.parametrize(
    ("of_source", "of_replaced", "wanted"),
    [(0o644, None, 0o644), (0o444, None, 0o644), (0o600, None, 0o600), (0o640, None, 0o640),
     (0o644, 0o600, 0o600), (0o600, 0o644, 0o600)],
)  # fmt: skip
def test_an_output_is_as_private_as_its_source_and_the_file_it_replaces(
    source, of_source, of_replaced, wanted
):
    source.chmod(of_source)
    output = source.with_name("output")
    if of_replaced:
        output.touch(of_replaced)
    with draft(output, [source]) as file:
        assert file.parent.stat().st_mode & 0o077 == 0
        file.write_text("new")
    assert output.stat().st_mode & 0o777 == wanted
