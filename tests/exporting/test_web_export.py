"""`export(system="web")`: its files, its check and its refusals. No browser takes part."""

import shutil
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import onnx
import pytest

import onnxkiln
from onnxkiln import CheckError, InputError, UnsupportedError
from onnxkiln.base.options import Options, checked_options
from onnxkiln.exporting import check
from onnxkiln.exporting.platforms import WEB, resolve_cpus
from onnxkiln.exporting.web import files
from onnxkiln.exporting.web.binding import WebModel
from onnxkiln.exporting.writing import ExportSpec
from onnxkiln.preparation.build import prepare_and_check
from onnxkiln.targets.job import Job
from tests.support.models import build, normal, save

pytestmark = pytest.mark.system

WEIGHTS = normal(48, 40)
LAYER = build("(float[N,48] x) => (float[N,40] y) { p = MatMul(x, w) y = Relu(p) }", {"w": WEIGHTS})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return onnxkiln.export(LAYER, tmp_path_factory.mktemp("web"), "layer", "web")


def test_both_builds_are_checked_and_share_their_weights(made):
    assert (made.system, made.cpus) == ("web", ("relaxed-simd", "simd128"))
    assert made.check.status == "passed"
    assert made.check.reason == "compared relaxed-simd and simd128 with the source"
    assert set(made.library.parent.iterdir()) == set(made.files)
    assert [path.name for path in (made.library, made.header)] == ["layer.mjs", "layer.d.ts"]
    assert made.weights.stat().st_size < 1.1 * WEIGHTS.nbytes
    x = normal(7, 48)
    for level in made.cpus:
        with WebModel(
            made.library.with_suffix(f".{level}.wasm").read_bytes(), made.weights
        ) as model:
            y = model.run_as_source({"x": x})["y"]
        np.testing.assert_allclose(y, np.maximum(x @ WEIGHTS, 0), atol=1e-4)


def test_the_check_runs_the_module_itself(made, tmp_path):
    folder = shutil.copytree(made.library.parent, tmp_path / "copy")
    data = bytearray(made.weights.read_bytes())
    data[400:404] = np.float32(9).tobytes()
    (folder / made.weights.name).write_bytes(data)
    onnx.save(LAYER, source := tmp_path / "model.onnx")
    cpus = resolve_cpus(["simd128"], WEB)
    recipe = ExportSpec("layer", WEB, cpus, Options(target="native"), None, may_prepare=True)
    with pytest.raises(CheckError, match="simd128"):
        check.check_export(source, recipe, folder, [made], None, lambda _: None)


def test_a_native_build_is_made_only_where_preparing_has_choices_to_try(tmp_path):
    def status(**options):
        options = checked_options(target="native", cpu="simd128", **options)
        job = Job(save(LAYER, tmp_path), options, lambda _: None)
        return prepare_and_check("native", job, Path(mkdtemp(dir=tmp_path))).report.check.status

    assert (status(), status(precision="int16")) == ("not checked", "passed")


def test_an_export_replaces_its_own_files_and_no_other(made, tmp_path):
    folder = shutil.copytree(made.library.parent, tmp_path / "copy")
    for name in ("layer.mjs", "layer.simd128.wasm", "layer.d.ts"):
        ours = (folder / name).read_bytes()
        (folder / name).write_bytes(b"\0asm\1\0\0\0 by hand")
        with pytest.raises(InputError, match=f"{name} is in the way"):
            onnxkiln.export(LAYER, folder, "layer", "web")
        (folder / name).write_bytes(ours)
    assert onnxkiln.export(LAYER, folder, "layer", "web", cpu="simd128").cpus == ("simd128",)


def test_a_cpu_must_suit_the_system(tmp_path):
    with pytest.raises(InputError, match='needs system="web"'):
        onnxkiln.export(LAYER, tmp_path, cpu="simd128")
    with pytest.raises(InputError, match="must be relaxed-simd or simd128"):
        onnxkiln.export(LAYER, tmp_path, system="web", cpu="x86-64-v3")


def test_weights_that_cannot_fit_are_refused_before_preparing(tmp_path, monkeypatch):
    assert 2**32 - 2**27 < files.MOST_WEIGHT_BYTES < 2**32
    monkeypatch.setattr(files, "MOST_WEIGHT_BYTES", WEIGHTS.nbytes - 1)
    with pytest.raises(UnsupportedError, match="WebAssembly has 4 GiB"):
        onnxkiln.export(LAYER, tmp_path / "web", system="web", prepare=False)
    assert not (tmp_path / "web").exists()


def test_weights_that_outgrow_the_memory_when_packed_are_refused(made, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_WEIGHT_BYTES", WEIGHTS.nbytes)
    with pytest.raises(UnsupportedError, match="WebAssembly has 4 GiB"):
        onnxkiln.export(LAYER, tmp_path, system="web")
    assert not [*tmp_path.iterdir()]
