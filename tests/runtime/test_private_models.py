"""What is made from a model is no more readable than the model, and damage in it is never used."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import onnxkiln
from onnxkiln.base.access import EVERYONE, OWNER, Readers, readers_of
from tests.support.bit_rot import flip_middle, largest_file
from tests.support.models import normal
from tests.support.preparing import assert_dense, dense, entries, record_children, save_external


def save_public(folder):
    folder.mkdir()
    model = save_external(dense(), folder / "m.onnx")
    (folder / "weights.bin").chmod(0o644)  # onnx makes it private.
    return model


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """A public model and its cache, under the usual umask."""
    folder, before = tmp_path_factory.mktemp("public"), os.umask(0o022)
    folder.chmod(0o755)
    onnxkiln.prepare(save_public(folder / "models"), cache_dir=folder / "cache")
    os.umask(before)
    return folder


@pytest.fixture
def model(prepared, tmp_path, empty_cache):
    """A copy of both. The entry still names the first model as its source."""
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    return tmp_path / "models/m.onnx"


def open_to_others(folder):
    """The files with content in a folder that another user can read."""
    found = []
    for path in folder.iterdir():
        if path.is_dir() and path.stat().st_mode & stat.S_IXOTH:
            found += open_to_others(path)
        elif path.is_file() and path.stat().st_mode & stat.S_IROTH and path.stat().st_size:
            found.append(path)
    return found


@pytest.mark.parametrize(
    ("file", "folder", "expected"),
    [
        (0o644, 0o755, "everyone"),
        (0o444, 0o711, "everyone"),
        (0o640, 0o755, "group"),
        (0o644, 0o750, "group"),
        (0o640, 0o700, "owner"),
        (0o644, 0o744, "owner"),
        (0o600, 0o755, "owner"),
        (0o604, 0o755, "owner"),
    ],
)
def test_the_file_and_the_folders_above_it_decide_who_reads(tmp_path, file, folder, expected):
    source = tmp_path / "above/models/m.onnx"
    source.parent.mkdir(parents=True)
    source.touch()
    (tmp_path / "link").symlink_to(source)
    source.chmod(file)
    (tmp_path / "above").chmod(folder)
    readers = {"everyone": EVERYONE, "owner": OWNER, "group": Readers(0o770, source.stat().st_gid)}
    for named in (source, tmp_path / "link"):
        assert readers_of([named], tmp_path / "out") == readers[expected]
    assert readers_of([source, tmp_path / "gone"], tmp_path / "out") == OWNER


@pytest.mark.parametrize("private", ["weights.bin", "."])
def test_a_private_model_stays_private_in_the_cache_and_in_a_kiln_file(
    tmp_path, empty_cache, private
):
    model = save_public(tmp_path / "models")
    (model.parent / private).chmod(0o700)
    onnxkiln.prepare(model, tmp_path / "shipped/m.kiln")
    with onnxkiln.load(tmp_path / "shipped/m.kiln") as session:
        assert session.constant("w").tobytes() == normal(32, 48).tobytes()
    assert len(list(empty_cache.glob("copies/*"))) == 2
    visible = [*open_to_others(empty_cache), *open_to_others(tmp_path / "shipped")]
    assert [path for path in visible if path.parent.name != "notes"] == []
    assert private != "." or visible == []  # Otherwise there may be a note on the public file.


def test_an_entry_follows_the_sources_that_have_its_content(prepared, model, empty_cache):
    def is_public():
        return bool(open_to_others(empty_cache / "entries"))

    def load(source):
        onnxkiln.load(source, prepare=False).close()

    first = prepared / "models/m.onnx"
    model.chmod(0o600)
    load(model)
    assert is_public()  # Its first source still is.
    first.chmod(0o600)
    try:
        load(model)
        assert not is_public()
    finally:
        first.chmod(0o644)
    model.chmod(0o644)
    load(model)
    readable = open_to_others(empty_cache / "entries")
    assert {"record", "program"} <= {path.name for path in readable}
    assert not any(os.fsencode(first) in path.read_bytes() for path in readable)
    (model.parent / "weights.bin").chmod(0o600)
    load(model)
    assert not is_public()


def test_a_kiln_file_from_bytes_is_private(tmp_path):
    onnxkiln.prepare(dense(), tmp_path / "m.kiln")
    assert stat.S_IMODE((tmp_path / "m.kiln").stat().st_mode) == 0o600


@pytest.mark.parametrize("target", ["native", "ort"])
@pytest.mark.slow
def test_damaged_weights_in_the_cache_are_prepared_again(empty_cache, monkeypatch, target):
    width = 40_000
    onnxkiln.prepare(dense(width=width).SerializeToString(), target=target)
    flip_middle(largest_file(Path(*entries(empty_cache), "prepared")))
    children = record_children(monkeypatch)
    with onnxkiln.load(dense(width=width), target=target) as session:
        assert_dense(session, width=width)
    assert len(children) == len(entries(empty_cache)) == 1
    assert open_to_others(empty_cache / "entries") == []  # It was given as bytes.
