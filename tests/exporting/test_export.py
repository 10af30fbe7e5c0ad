"""`export`: its answers are Python's to the last bit, and it refuses what it cannot serve."""

import dataclasses
import json
import shutil
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, Popen

import numpy as np
import pytest

import onnxkiln
from onnxkiln.cli.app import status_of
from onnxkiln.exporting import writing
from onnxkiln.exporting.binding import CallFailed
from tests.support.exports import TINY, assert_identical, opened, tiny_inputs
from tests.support.models import build, minilm_inputs, minilm_path, normal, save

pytestmark = pytest.mark.system

NEGATE = build("(float[N] x) => (float[N] y) { y = Neg(x) }")
ONE_CPU = {"cpu": "x86-64-v3"}


def test_minilm_is_small_and_answers_as_python_does(minilm):
    assert minilm.check.status == "passed"
    assert minilm.library.stat().st_size < 10**6
    # Each build packs the products' weights in its own way, and the embeddings are stored once.
    assert minilm.weights.stat().st_size < 1.5 * minilm_path().stat().st_size
    with opened(minilm) as model:
        session = onnxkiln.load(minilm_path(), target="native", cpu=model.cpu)
        for shape in [(1, 1), (3, 37), (1, 128), (0, 5)]:
            inputs = minilm_inputs(*shape, padded=True)
            assert_identical(model.run(inputs), session.run(inputs))


def test_processes_share_one_copy_of_the_weights_which_ends_with_the_last(minilm):
    def copies():
        """For each copy in shared memory, how many use it and how many bytes it takes."""
        head, *rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
        segments = [dict(zip(head, map(int, row), strict=True)) for row in rows]
        size = minilm.weights.stat().st_size + 8
        return [(each["nattch"], each["rss"]) for each in segments if each["size"] == size]

    hold = """if True:
        import ctypes, os, sys
        library, model = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
        print(library.kiln_open(os.fsencode(sys.argv[2]), 0, ctypes.byref(model)), flush=True)
        input()"""
    command = [sys.executable, "-c", hold, minilm.library, minilm.weights]
    with ExitStack() as stack:
        hosts = [stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE)) for _ in range(3)]
        assert [host.stdout.readline() for host in hosts] == [b"0\n"] * 3
        [(users, size)] = copies()
        assert users == 3 and size < 1.03 * minilm_path().stat().st_size  # Only one build's.
        for host in hosts:
            host.kill()
    assert copies() == []


def test_damage_anywhere_in_large_weights_is_refused(minilm, tmp_path):
    made = dataclasses.replace(minilm, weights=Path(shutil.copy(minilm.weights, tmp_path)))
    words = np.memmap(made.weights, np.uint32)
    damages = [lambda x: x ^ np.uint32(1 << 31), np.zeros_like, lambda x: np.roll(x, 8)]
    places = np.linspace(10_000, len(words) - 10_000, 6, dtype=int)
    with opened(minilm):  # That a sound copy is at hand excuses nothing.
        for start, damage in zip(places, damages * 2, strict=True):
            part = words[start : start + 32]
            sound, part[:] = part.copy(), damage(part)
            with pytest.raises(CallFailed, match="is damaged"):
                opened(made)
            part[:] = sound


def test_control_flow_and_failures_are_as_in_python(tiny):
    with opened(tiny) as model:
        session = onnxkiln.load(TINY, target="native", cpu=model.cpu)
        for sizes in [(3, 5, 4), (0, 0, 0), (300, 3_000_000, 1000), (1, -4, -1)]:
            assert_identical(model.run(tiny_inputs(*sizes)), session.run(tiny_inputs(*sizes)))
        inputs = tiny_inputs() | {"ids": np.array([1, -11, 2])}
        with pytest.raises(onnxkiln.InputError) as in_python:
            session.run(inputs)
        with pytest.raises(CallFailed) as in_c:
            model.run(inputs)
        assert str(in_c.value) == str(in_python.value)


def test_selection_seeded_noise_and_the_maths_library_are_as_in_python(tmp_path):
    source = build(
        """(float[A,B] x, int64[1] k, double[C] d) => (float[A,B] sums, float[A,?] top,
            int64[A,?] top_at, float[A,B] noise, double[C] waves, double[C] powers) {
            sums = CumSum(x, axis)
            top, top_at = TopK(x, k)
            noise = RandomNormalLike<seed = -3.5>(x)
            sines = Sin(d)
            cosines = Cos(d)
            waves = Mod<fmod = 1>(cosines, sines)
            exponentials = Exp(d)
            logarithms = Log(exponentials)
            powers = Pow(exponentials, logarithms)
        }""",
        {"axis": 1},
    )
    cases = [
        {"x": normal(rows, 9), "k": np.array([k]), "d": np.linspace(-3, 3, count)}
        for rows, k, count in [(2, 4, 10), (30, 9, 5000), (0, 0, 0)]
    ]
    made = onnxkiln.export(source, tmp_path, samples=cases[:1], **ONE_CPU)
    assert made.check.status == "passed"
    with opened(made) as model:
        session = onnxkiln.load(source, target="native", samples=cases[:1], **ONE_CPU)
        for case in cases:
            assert_identical(model.run(case), session.run(case))


def test_a_faulty_library_fails_its_check_and_replaces_nothing(tmp_path, monkeypatch, capsys):
    model = build("(float[300] x) => (float[300] y) { y = Mul(x, w) }", {"w": normal(300)})
    path = save(model, tmp_path, "3-d.onnx")
    folder = tmp_path / "out"
    assert status_of(["export", str(path), "-o", str(folder), "--cpu", "x86-64-v3", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["check"]["status"] == "passed" and printed["cpus"] == ["x86-64-v3"]
    before = {file.name: file.read_bytes() for file in folder.iterdir()}
    assert sorted(before) == [
        "libmodel_3_d.so",
        "model_3_d.h",
        "model_3_d.onnx",
        "model_3_d.weights",
    ]

    finish = writing.WeightsFile.finish

    def spoil(weights, settings):
        stamp = finish(weights, settings)
        weights._file.write(bytes(400))
        return stamp

    monkeypatch.setattr(writing.WeightsFile, "finish", spoil)
    with pytest.raises(onnxkiln.CheckError, match='failed its check on x86-64-v3: output "y"'):
        onnxkiln.export(path, folder, **ONE_CPU)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": "my-model"}, "C identifier"),
        ({"name": "../up"}, "C identifier"),
        ({"name": "n" * 101}, "100 characters"),
        ({"system": "plan9"}, "linux, windows, macos"),
        ({"cpu": "pentium"}, "not known"),
        ({"cpu": 3}, "must be a name"),
        ({"cpu": ["x86-64-v3", "armv8-a"]}, "one architecture"),
        ({"system": "windows", "cpu": "armv8-a"}, "Windows for Arm"),
        ({"target": "ort"}, "native engine"),
        ({"padding": "trim"}, "keep"),
        ({"prepare": False}, "not prepared"),
    ],
)
def test_bad_options_are_refused(tmp_path, empty_cache, options, words):
    with pytest.raises(onnxkiln.KilnError, match=words):
        onnxkiln.export(NEGATE, tmp_path / "out", **options)


def test_a_folder_that_cannot_be_made_and_a_cancelled_export_are_errors(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(onnxkiln.KilnError, match="cannot write"):
        onnxkiln.export(NEGATE, tmp_path / "file")
    cancel = threading.Event()
    with pytest.raises(onnxkiln.Cancelled):
        onnxkiln.export(NEGATE, tmp_path / "out", cancel=cancel, progress=lambda _: cancel.set())
    assert not any((tmp_path / "out").glob("*"))


@pytest.mark.parametrize("name", ["m.h", "m.onnx", "m.weights", "libm.so"])
def test_a_file_that_no_export_wrote_is_not_replaced(tmp_path, name):
    (tmp_path / name).write_text("the user's own")
    with pytest.raises(onnxkiln.InputError, match=f"{name} is in the way"):
        onnxkiln.export(NEGATE, tmp_path, "m", **ONE_CPU)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: "the user's own"}


def test_a_private_model_replaces_an_earlier_export_with_private_files(tiny, tmp_path):
    folder = shutil.copytree(tiny.library.parent, tmp_path / "out")
    (path := save(NEGATE, tmp_path)).chmod(0o600)
    with opened(onnxkiln.export(path, folder, "tiny", **ONE_CPU)) as model:
        assert model.run({"x": np.float32([3])})["y"] == -3
    assert [file.stat().st_mode & 0o077 for file in folder.iterdir()] == [0] * 4


def test_a_user_with_no_home_can_export(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "file"))
    made = onnxkiln.export(NEGATE, tmp_path / "out", cache_dir=tmp_path / "cache", **ONE_CPU)
    assert made.check.status == "passed"
