"""The ort target on other providers, and when they are missing."""

import ctypes
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

import onnxkiln
from onnxkiln import DeviceError, ModelError
from onnxkiln.base.options import Options
from onnxkiln.targets import ort
from onnxkiln.targets.ort.devices import display_drivers, gpus
from onnxkiln.targets.ort.providers import accelerators, device_facts, with_cache
from tests.support.models import assert_close, build, normal, save
from tests.support.preparing import run_first_in_children
from tests.support.sessions import lookup_answer, lookup_inputs, lookup_model, python
from tests.support.webgpu import software_gpu

CUDA = ["CUDAExecutionProvider", "CPUExecutionProvider"]


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(ort, "gpus", lambda vendor: [])


def test_a_preferred_device_falls_back_and_says_why(no_gpu):
    with pytest.warns(RuntimeWarning, match="CUDAExecutionProvider .* Install onnxruntime-gpu"):
        session = onnxkiln.load(lookup_model(), providers=CUDA)
    with session:
        assert "CUDAExecutionProvider" in session.report.fallback
        assert_close(session.run(lookup_inputs()), lookup_answer(lookup_inputs()))


def test_a_required_device_raises():
    with pytest.raises(DeviceError, match="CUDAExecutionProvider"):
        onnxkiln.load(lookup_model(), providers=CUDA, require_device=True)


def test_on_a_host_with_that_gpu_preferred_counts_as_required(monkeypatch):
    monkeypatch.setattr(ort, "gpus", lambda vendor: ["H100"] if vendor == "nvidia" else [])
    with pytest.raises(DeviceError):
        onnxkiln.load(lookup_model(), providers=CUDA)
    assert not ort.requires_device(Options(providers=((CUDA[0], {}),), require_device=False))
    assert not ort.requires_device(Options(providers=(("MIGraphXExecutionProvider", {}),)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:falling back")
def test_a_broken_model_is_not_mistaken_for_a_missing_device(no_gpu):
    model = lookup_model()
    model.graph.node[1].input[0] = "nowhere"
    with pytest.raises(ModelError, match="nowhere"):
        onnxkiln.load(model, providers=CUDA)


def test_gpus_are_known_from_their_drivers(tmp_path, monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    write("proc/driver/nvidia/gpus/0000:01:00.0/information", "Model: \t NVIDIA L4\nIRQ: 9\n")
    write("proc/driver/nvidia/version", "NVRM version: Kernel Module  550.54.15  Tue\n")
    write("sys/class/kfd/kfd/topology/nodes/0/properties", "gfx_target_version 0\n")
    write("sys/class/kfd/kfd/topology/nodes/1/properties", "gfx_target_version 110000\n")
    assert gpus("nvidia", tmp_path) == gpus("amd", tmp_path) == []
    write("dev/nvidia0")
    write("dev/kfd")
    assert gpus("nvidia", tmp_path) == ["NVIDIA L4, driver 550.54.15"]
    write("sys/module/amdgpu/version", "6.8.5\n")
    write("opt/rocm/.info/version", "6.2.0-66\n")
    assert gpus("amd", tmp_path) == ["AMD GPU, gfx version 110000, driver 6.8.5, ROCm 6.2.0-66"]
    write("sys/class/drm/renderD128/device/uevent", "DRIVER=i915\nPCI_ID=8086:56A0\n")
    assert display_drivers(tmp_path) == [f"GPU 8086:56A0, driver of Linux {os.uname().release}"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus("nvidia", tmp_path) == []


def test_without_proc_the_drivers_library_tells_its_version(tmp_path, monkeypatch):
    nvml = SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlSystemGetDriverVersion=lambda text, size: setattr(text, "value", b"560.94"),
        nvmlDeviceGetHandleByIndex_v2=lambda index, device: index >= 2,
        nvmlDeviceGetName=lambda device, text, size: setattr(text, "value", b"RTX 4070"),
        nvmlShutdown=lambda: 0,
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: nvml)
    assert gpus("nvidia", tmp_path) == ["RTX 4070, driver 560.94"] * 2


def test_every_provider_on_a_gpu_is_tied_to_the_driver(monkeypatch):
    monkeypatch.setattr("onnxkiln.targets.ort.providers.display_drivers", lambda: ["driver 31.0"])
    openvino = "OpenVINOExecutionProvider"
    assert "driver 31.0" in device_facts(("DmlExecutionProvider", {}))
    assert "driver 31.0" in device_facts((openvino, {"device_type": "GPU"}))
    assert device_facts((openvino, {"device_type": "CPU"})) == []


# A build with three more providers, which run on the CPU and name their caches as the real ones do.
STAND_INS = """
    import os, pathlib, sys, onnxruntime
    from onnxruntime.capi import onnxruntime_inference_collection as collection

    CPU, preloaded = "CPUExecutionProvider", []
    NAMES = [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CoreML")]
    onnxruntime.get_available_providers = lambda: [*NAMES, CPU]
    onnxruntime.preload_dlls = lambda: preloaded.append(not os.environ.get("LACKS_CUDNN"))

    class Session(collection.InferenceSession):
        def __init__(self, model, options, providers, **keywords):
            super().__init__(model, options, [CPU], **keywords)
            self.active, about = [CPU], self.get_modelmeta()
            for name, settings in providers[:-1]:
                if name != NAMES[2] and not any(preloaded):
                    print("\\x1b[1;31m[E:onnxruntime] no libcudnn.so.9\\x1b[m", file=sys.stderr)
                    continue
                self.active.insert(-1, name)
                if folder := settings.get("trt_engine_cache_path"):
                    file = "" if isinstance(model, bytes) else os.path.basename(model)
                    self.compile(pathlib.Path(folder, f"{file}_{about.graph_name}"))
                if folder := settings.get("ModelCacheDirectory"):
                    key = about.custom_metadata_map.get("COREML_CACHE_KEY", "")
                    valid = key.isalnum() and len(key) <= 64
                    self.compile(pathlib.Path(folder, key if valid else str(hash(model))))

        def compile(self, path):
            if not path.exists():
                print("compiles")
                path.write_text("engine")

        def get_providers(self):
            return self.active

    collection.InferenceSession = Session
"""


@pytest.fixture
def stand_ins(tmp_path, monkeypatch, empty_cache):
    run_first_in_children(STAND_INS, tmp_path, monkeypatch)
    return {"PYTHONPATH": os.pathsep.join([str(tmp_path / "hook"), os.getenv("PYTHONPATH", "")])}


@pytest.mark.parametrize("name", ["Tensorrt", pytest.param("CoreML", marks=pytest.mark.slow)])
def test_what_a_provider_compiled_is_found_from_the_cache_and_a_kiln_file(
    stand_ins, tmp_path, name
):
    code = """
        import sys, onnxkiln
        source, kiln, providers = sys.argv[1], sys.argv[2], [sys.argv[3]]
        onnxkiln.prepare(source, kiln, providers=providers, require_device=True)
        for model in (source, kiln):
            with onnxkiln.load(model, providers=providers, prepare=False) as session:
                print(session.report.fallback, *session.metadata)
    """
    paths = save(lookup_model(), tmp_path), tmp_path / "model.kiln"
    assert python(code, *paths, f"{name}ExecutionProvider", **stand_ins) == "None labels\n" * 2


@pytest.mark.slow
def test_a_cache_folder_of_the_users_own_is_keyed_by_the_weights(stand_ins, tmp_path):
    code = """
        import sys, tempfile, onnxkiln
        providers = [("CoreMLExecutionProvider", {"ModelCacheDirectory": sys.argv[1]})]
        for source in sys.argv[2:]:
            with tempfile.TemporaryDirectory() as cache:
                onnxkiln.prepare(source, providers=providers, require_device=True, cache_dir=cache)
    """
    text, own = "(float[N,32] x) => (float[N,32] y) { y = MatMul(x, w) }", tmp_path / "own"
    own.mkdir()
    sources = [
        save(build(text, {"w": normal(32, 32, seed=seed)}), tmp_path, f"{place}.onnx")
        for place, seed in enumerate([1, 1, 2])
    ]
    python(code, own, *sources, **stand_ins)
    assert len(list(own.iterdir())) == 2


@pytest.mark.slow
def test_a_provider_that_does_not_start_is_explained_by_the_childs_log(stand_ins, tmp_path):
    code = """
        import sys, onnxkiln
        try:
            onnxkiln.load(sys.argv[1], providers=["CUDAExecutionProvider"], require_device=True)
        except onnxkiln.DeviceError as error:
            print(error)
    """
    message = python(code, save(lookup_model(), tmp_path), LACKS_CUDNN=1, **stand_ins)
    assert "did not start" in message and "\n  [E:onnxruntime] no libcudnn.so.9\n" in message


def test_only_providers_ahead_of_the_cpu_count():
    names = ["AzureExecutionProvider", *CUDA, "TensorrtExecutionProvider"]
    assert accelerators([(name, {}) for name in names]) == [(CUDA[0], {})]


def test_a_cache_folder_of_the_users_own_is_left_alone(tmp_path):
    name = "TensorrtExecutionProvider"
    assert with_cache((name, {"device_id": "1"}), tmp_path)[1] == {
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(tmp_path / name),
        "device_id": "1",
    }
    own = (name, {"trt_engine_cache_path": "mine"})
    assert with_cache(own, tmp_path) == own


# It loads with the options given, runs at two shapes, and prints what happened.
TRY_PROVIDER = """
    import gc, json, sys, warnings, onnxkiln
    from onnxkiln.runtime.session import executor_of
    from onnxkiln.store.files import Scratch
    from tests.support.models import assert_close
    from tests.support.sessions import lookup_answer, lookup_inputs

    options = json.loads(sys.argv[2])
    with warnings.catch_warnings(record=True) as caught:
        try:
            session = onnxkiln.load(sys.argv[1], **options)
        except onnxkiln.KilnError as error:
            print(json.dumps({"error": type(error).__name__}))
            sys.exit()
    with session:
        for inputs in (lookup_inputs(), lookup_inputs(2, 7 if "shapes" in options else 30, 1)):
            tolerance = 2e-2 if "precision" in options else 1e-4
            assert_close(session.run(inputs), lookup_answer(inputs), tolerance)
        assert session.profile(inputs, runs=1).kernels
        copies = [each.path for each in gc.get_objects() if type(each) is Scratch]
        print(json.dumps({
            "blobs": sorted(path.name for each in copies for path in each.rglob("*.blob")),
            "providers": executor_of(session).manifest.details["providers"],
            "precision": session.report.precision,
            "check": session.report.check.status,
            "warnings": [str(each.message) for each in caught],
        }))
"""


def attempt(path, environment=None, **options):
    printed = python(TRY_PROVIDER, path, json.dumps(options), **environment or {})
    return json.loads(printed.splitlines()[-1])


@pytest.fixture
def openvino_build():
    tools = os.environ.get("ONNXKILN_TEST_TOOLS", Path.home() / ".cache" / "onnxkiln-test-tools")
    folder = Path(tools, "onnxruntime-openvino")
    assert folder.is_dir(), "the OpenVINO build is missing: run .ci/openvino-ort-setup"
    return {"PYTHONPATH": folder}


@pytest.mark.system
def test_openvino_compiles_into_the_entry_while_preparing(openvino_build, empty_cache, tmp_path):
    path = save(lookup_model(), tmp_path)
    providers = [("OpenVINOExecutionProvider", {"device_type": "CPU"})]
    options = {"providers": providers, "shapes": {"ids": (2, 7)}, "require_device": True}
    first = attempt(path, openvino_build, **options)
    [entry] = (empty_cache / "entries").iterdir()
    before = {path: path.stat().st_mtime_ns for path in entry.rglob("*")}
    stored = sorted(path.name for path in before if path.suffix == ".blob")
    assert stored
    # OpenVINO would have added a blob if it had not found its own.
    assert (
        first
        == attempt(path, openvino_build, prepare=False, **options)
        == {
            "blobs": stored,
            "providers": ["OpenVINOExecutionProvider", "CPUExecutionProvider"],
            "precision": "f32",
            "check": "passed",
            "warnings": [],
        }
    )
    assert {path: path.stat().st_mtime_ns for path in entry.rglob("*")} == before


@pytest.mark.system
def test_openvino_without_its_device_or_with_a_broken_model(openvino_build, tmp_path):
    path = save(lookup_model(), tmp_path)
    npu = [("OpenVINOExecutionProvider", {"device_type": "NPU"})]
    assert attempt(path, openvino_build, providers=npu, require_device=True) == {
        "error": "DeviceError"
    }
    preferred = attempt(path, openvino_build, providers=npu)
    assert preferred["providers"] == ["CPUExecutionProvider"]
    assert "OpenVINOExecutionProvider" in preferred["warnings"][0]

    broken = lookup_model()
    broken.graph.node[1].input[0] = "ids"
    cpu = [("OpenVINOExecutionProvider", {"device_type": "CPU"})]
    path = save(broken, tmp_path)
    assert attempt(path, openvino_build, providers=cpu, require_device=True) == {
        "error": "ModelError"
    }


@pytest.mark.system
def test_a_gpu_plugin_runs_in_float16_when_a_provider_before_it_is_missing(tmp_path):
    software_gpu()
    providers = ["QNNExecutionProvider", ("WebGpuExecutionProvider", {"device_id": 0})]
    found = attempt(save(lookup_model(), tmp_path), providers=providers, precision="f16")
    assert found["providers"][0] == "WebGpuExecutionProvider"
    assert (found["precision"], found["check"]) == ("f16", "passed")
    assert "going on without QNNExecutionProvider" in found["warnings"][0]
