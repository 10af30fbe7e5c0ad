import json
import os
import shutil
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from onnxkiln.cli.app import status_of
from onnxkiln.store import digests, pruning, release
from onnxkiln.store.cache import Cache
from onnxkiln.store.digests import StatCache

A, B, C = ("a" * 32, "b" * 32, "c" * 32)
LARGE = 17 * 2**20  # Two threads share its pieces.


@pytest.fixture
def cache(tmp_path):
    cache = Cache(tmp_path / "cache")
    assert cache.obstacle() is None
    return cache


def publish(cache, key, size=1000, last_used=None):
    with closing(cache.begin(key)) as entry:
        (entry.folder / "part").mkdir()
        (entry.folder / "part/data").write_bytes(b"x" * size)
        entry.publish({"key": key}, [], cache.entries / entry.folder.name)
    if last_used is not None:
        os.utime(entry.folder, (last_used, last_used))
    return entry.folder


def keys(cache):
    return sorted(entry.content["key"] for entry in pruning.list_entries(cache))


def verify(cache, key):
    (entry,) = cache.find(key)
    with closing(entry):
        entry.verify(threads=2)


def test_an_entry_is_invisible_until_published_and_gone_if_abandoned(cache):
    with closing(cache.begin(A)) as entry:
        assert cache.find(A) == []
        pruning.sweep(cache)
        assert entry.folder.exists()
    assert list(cache.building.iterdir()) == []


@pytest.mark.parametrize("size", [1000, LARGE])
@pytest.mark.parametrize("damage", ["cut", "flip", "delete"])
def test_damage_to_a_file_is_noticed(cache, size, damage):
    data = publish(cache, A, size) / "part/data"
    verify(cache, A)
    before = data.stat()
    if damage == "delete":
        data.unlink()
    else:
        data.write_bytes(b"x" * (size - 1) + (b"" if damage == "cut" else b"y"))
        os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises((ValueError, FileNotFoundError)):
        verify(cache, A)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_the_digest_covers_every_piece_and_its_place_on_any_number_of_threads(threads):
    data = np.random.default_rng(0).integers(0, 256, 25 * 2**20 + 5, np.uint8)
    running, sound = threading.active_count(), digests.digest_in_pieces(data.data, 1)
    assert digests.digest_in_pieces(data.data, threads) == sound
    for at in (*range(0, data.size, 2**21), -1):
        data[at] ^= 1
        assert digests.digest_in_pieces(data.data, threads) != sound
        data[at] ^= 1
    swapped = np.concatenate([data[2**22 : 2**23], data[: 2**22], data[2**23 :]])
    assert digests.digest_in_pieces(swapped.data, threads) != sound
    assert threading.active_count() <= running


def test_an_entry_with_a_damaged_record_is_not_found_and_is_swept(cache):
    record = publish(cache, A) / "record"
    record.write_bytes(record.read_bytes().replace(b"1000", b"1001"))
    assert cache.find(A) == []
    pruning.sweep(cache)
    assert list(cache.entries.iterdir()) == []


def test_what_a_stranger_owns_or_can_write_is_not_trusted(cache, monkeypatch):
    folder = publish(cache, A)
    (folder / "part/data").chmod(0o666)
    with pytest.raises(ValueError, match="another user"):
        verify(cache, A)
    folder.chmod(0o777)
    assert cache.find(A) == []
    folder.chmod(0o755)

    if os.geteuid() == 0:
        os.chown(cache.root, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    foreign = Cache(cache.root)
    assert foreign.find(A) == []
    assert "another user" in foreign.obstacle()


def test_pruning_takes_the_least_recently_used_that_nobody_holds(cache):
    for age, key in enumerate((A, B, C)):
        publish(cache, key, last_used=1000 + age)
    (held,) = cache.find(A)
    pruning.prune(cache, 2000)
    assert keys(cache) == [A, C]
    held.mark_used("model", [])
    held.close()
    pruning.prune(cache, 1000)
    assert keys(cache) == [A]


def test_clearing_hides_an_entry_in_use_and_its_last_user_removes_it(cache):
    folder = publish(cache, A)
    (held,) = cache.find(A)
    pruning.clear(cache)
    assert cache.find(A) == []
    assert bytes(held.files("part").view("data")) == b"x" * 1000
    held.close()
    assert not folder.exists()


def test_clearing_leaves_other_peoples_files(cache):
    publish(cache, A)
    others = [cache.root / "mine.txt", cache.notes / "mine.txt", cache.entries / "mine" / "file"]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    pruning.clear(cache)
    assert keys(cache) == []
    assert all(path.exists() for path in others)


def test_a_lock_holds_up_only_its_own_key(cache):
    calls = []

    def give_up_after_one_try():
        calls.append(None)
        if len(calls) > 1:
            raise TimeoutError

    with cache.lock(A, lambda: None):
        with cache.lock(B, give_up_after_one_try):
            calls.clear()
        with pytest.raises(TimeoutError), cache.lock(A, give_up_after_one_try):
            pass


def test_a_note_holds_until_the_file_changes_even_if_its_mtime_is_put_back(tmp_path):
    file, stat_cache = tmp_path / "file", StatCache(tmp_path)
    file.write_text("one")
    before = file.stat()
    time.sleep(0.05)
    assert stat_cache.get(file, "text", file.read_text) == "one"
    assert stat_cache.get(file, "text", pytest.fail) == "one"
    file.write_text("two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert stat_cache.get(file, "text", file.read_text) == "two"


def test_verifying_finds_a_flipped_bit_that_left_the_time_alone(cache, capsys):
    def verified():
        assert status_of(["cache", "verify", "--cache-dir", str(cache.root), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    data, _, record = (publish(cache, key, LARGE) for key in (A, B, C))
    data, record = data / "part/data", record / "record"
    before = data.stat()
    data.write_bytes(b"x" * (LARGE - 1) + b"y")
    os.utime(data, ns=(before.st_atime_ns, before.st_mtime_ns))
    record.write_bytes(record.read_bytes()[:-1])
    found = verified()
    causes = sorted(entry["cause"] for entry in found["damaged"])
    assert (found["sound"], causes) == (1, ["its checksum is wrong", "part/data has changed"])
    assert keys(cache) == [B] and len(list(cache.entries.iterdir())) == 1
    assert verified() == {"sound": 1, "damaged": []}


def test_the_release_digest_covers_data_files_but_not_bytecode(tmp_path):
    package = shutil.copytree(
        Path(release.__file__).parents[1],
        tmp_path / "onnxkiln",
        ignore=shutil.ignore_patterns("*.pyc"),
    )
    before = list(release._sources(package))
    (package / "graph/__init__.pyc").touch()
    assert list(release._sources(package)) == before
    with (package / "graph/webgpu/kernels.txt").open("a") as file:
        file.write("more")
    assert list(release._sources(package)) != before
