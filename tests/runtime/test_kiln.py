"""A .kiln file needs nothing else, and outlives the release and the CPU that it was made for."""

import gc
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import onnxkiln
from onnxkiln import InputError, ModelError
from onnxkiln.base.cpu import host_cpu
from onnxkiln.cli.app import status_of
from tests.support.bit_rot import flip_middle, largest_file
from tests.support.models import assert_close, normal, save
from tests.support.preparing import assert_dense, dense, record_children, save_external

WIDTH = 20_000


@pytest.fixture(scope="module", params=["native", "ort"])
def made(request, tmp_path_factory):
    folder, elsewhere = (tmp_path_factory.mktemp("kiln") for _ in range(2))
    source = save_external(dense(width=WIDTH), folder / "model.onnx")
    words = ["--target", request.param, "--shape", "x=3,32", "--cache-dir", str(folder / "cache")]
    assert status_of(["prepare", str(source), "-o", str(elsewhere / "made.kiln"), *words]) == 0
    shutil.rmtree(folder)
    return elsewhere / "made.kiln", request.param


@pytest.fixture
def kiln(made, tmp_path, empty_cache):
    return Path(shutil.copy(made[0], tmp_path / "renamed é.kiln"))


def mapped_under(folder):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line[line.index("/") :] for line in lines if str(folder) in line}


def overwrite(path, how):
    if how == "renamed over":
        path.with_suffix(".new").write_bytes(bytes(path.stat().st_size))
        path.with_suffix(".new").replace(path)
    elif how == "written into":
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    else:
        os.truncate(path, 0)


def test_it_loads_with_its_own_options_from_one_copy_in_the_cache(kiln, made, empty_cache):
    with onnxkiln.load(kiln, prepare=False) as session:
        assert_dense(session, width=WIDTH)
        assert (session.target, session.inputs[0].shape) == (made[1], (3, 32))
        first = mapped_under(empty_cache)
        assert first and not mapped_under(kiln)
        np.testing.assert_array_equal(session.constant("w"), normal(32, WIDTH))
    with onnxkiln.load(shutil.copy(kiln, kiln.with_name("other.kiln")), prepare=False):
        assert first <= mapped_under(empty_cache)
    assert len(list((empty_cache / "copies").iterdir())) == 2  # The second is the source.
    assert status_of(["cache", "remove", str(kiln)]) == 0
    del session
    gc.collect()
    assert not mapped_under(empty_cache) and not list((empty_cache / "copies").iterdir())


@pytest.mark.parametrize("how", ["renamed over", "written into", "cut short"])
@pytest.mark.parametrize("writable", ["cache", "temporary folder", "nothing"])
def test_an_open_session_outlasts_its_file(kiln, tmp_path, monkeypatch, how, writable):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(kiln if writable == "nothing" else temporary))
    cache = tmp_path / "cache" if writable == "cache" else kiln / "below a file"
    with onnxkiln.load(kiln, threads=1, cache_dir=cache) as session:
        assert bool(mapped_under(temporary)) == (writable == "temporary folder")
        overwrite(kiln, how)
        assert_dense(session, width=WIDTH)
        session.threads = 2  # ONNX Runtime opens the model again for this.
        assert_dense(session, width=WIDTH)
        if how != "renamed over":
            with pytest.raises(ModelError, match="has changed"):
                session.constant("w")
    assert not list(temporary.rglob("copies/*"))


def test_a_forked_child_outlasts_the_file_and_the_cache(kiln, empty_cache):
    code = """if True:
        import os, shutil, sys, numpy as np, onnxkiln
        session, x = onnxkiln.load(sys.argv[1]), {"x": np.ones((3, 32), np.float32)}
        before = session.run(x)["y"]
        os.truncate(sys.argv[1], 0)
        shutil.rmtree(sys.argv[2])
        if os.fork() == 0:
            print(np.array_equal(session.run(x)["y"], before))
        else:
            os.wait()
    """
    done = subprocess.run([sys.executable, "-c", code, kiln, empty_cache], capture_output=True)
    assert done.stdout == b"True\n", done.stderr


@pytest.mark.parametrize("damage", ["flipped", "cut short", "deleted"])
def test_a_damaged_copy_is_made_again(kiln, empty_cache, damage):
    onnxkiln.load(kiln).close()
    largest = largest_file(empty_cache)
    {"flipped": flip_middle, "deleted": os.unlink}.get(damage, lambda it: os.truncate(it, 9))(
        largest
    )
    with onnxkiln.load(kiln, prepare=False) as session:
        assert_dense(session, width=WIDTH)
    assert not largest.exists()


def test_its_code_runs_only_from_a_local_kiln_path(kiln):
    for model in (kiln.read_bytes(), shutil.copy(kiln, kiln.with_suffix(".onnx"))):
        with pytest.raises(ModelError, match="only from a local path"):
            onnxkiln.load(model, prepare=False)


def test_other_options_and_other_releases_do_not_use_its_code(kiln, monkeypatch):
    with pytest.raises(ModelError, match="other options"):
        onnxkiln.load(kiln, shapes={"x": (4, 32)}, prepare=False)
    monkeypatch.setattr("onnxkiln.runtime.lookup.kiln.code_digest", lambda: "later")
    with pytest.raises(ModelError, match="another release"):
        onnxkiln.load(kiln, prepare=False)


@pytest.mark.slow
def test_from_bytes_it_is_prepared_again_once(kiln, monkeypatch):
    children = record_children(monkeypatch)
    for _ in range(2):
        with onnxkiln.load(kiln.read_bytes()) as session:
            assert_dense(session, width=WIDTH)
    assert len(children) == 1


@pytest.mark.parametrize("loaded_before", [False, True])
def test_damage_is_named(kiln, loaded_before):
    if loaded_before:
        onnxkiln.load(kiln).close()
    data = bytearray(kiln.read_bytes())
    data[len(data) // 4] ^= 1  # Among the packed weights.
    kiln.write_bytes(data)
    with pytest.raises(ModelError, match="checksum"):
        onnxkiln.load(kiln)
    for size, words in ((len(data) - 1, "cut off"), (100, "cut off"), (0, "header")):
        os.truncate(kiln, size)
        with pytest.raises(ModelError, match=words):
            onnxkiln.load(kiln)


@pytest.mark.slow
def test_a_file_for_another_cpu_is_vouched_for_and_prepared_again_here(tmp_path):
    foreign = "armv8-a" if "x86" in host_cpu().triple else "x86-64-v3"
    report = onnxkiln.prepare(dense(3), tmp_path / "m.kiln", target="native", cpu=foreign)
    assert report.check.status == "passed" and "cannot run code for" in report.check.reason
    with pytest.raises(ModelError, match="another CPU"):
        onnxkiln.load(tmp_path / "m.kiln", prepare=False)
    with onnxkiln.load(tmp_path / "m.kiln") as session:
        assert_dense(session, 3)
        assert session.report.check.status == "passed"


def test_the_output_cannot_overwrite_a_model(tmp_path):
    model = save(dense(), tmp_path)
    with pytest.raises(InputError, match=r"ends in \.kiln"):
        onnxkiln.prepare(model, model)


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_format_version_opens_for_ever(version):
    """Never write these files again: they stand for those that users have shipped."""
    name = {1: "format-1-samples.kiln", 2: "format-2.kiln"}[version]
    index = np.arange(1024).reshape(32, 32)
    x = np.cos(np.arange(128.0).reshape(4, 32)).astype(np.float32)  # The sample that was given.
    expected = np.maximum(x @ np.sin(index**2), 0) @ np.cos(index**2)
    path = Path(__file__).with_name(name)
    assert (x.tobytes() in path.read_bytes()) == (version == 1)
    with onnxkiln.load(path) as session:
        report = session.report
        # Without the sample's verdict, the first layer would stay in float32.
        assert (report.target, report.precision, report.kept_in_float32) == ("native", "int8", ())
        assert (report.check.status, report.check.tolerance) == ("passed", 0.05)
        assert ("generated inputs" in (report.check.reason or "")) == (version == 2)
        assert_close(session.run({"x": x}), {"y": expected.astype(np.float32)}, 0.02)


def test_a_file_of_format_version_1_keeps_its_shapes():
    with onnxkiln.load(Path(__file__).with_name("format-1.kiln")) as session:
        assert session.inputs[0].shape == (2, 3)
        x = np.arange(6, dtype=np.float32).reshape(2, 3)
        np.testing.assert_array_equal(session.run({"x": x})["y"], x * [1, 2, 3])
