"""What is known about ONNX Runtime's providers, and which of them can be used here."""

import ctypes
import functools
import importlib
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import NamedTuple

from onnxkiln.base.ort import CPU, Provider, runtime
from onnxkiln.base.system import utf8_path
from onnxkiln.targets.ort.devices import display_drivers, gpus

OPENVINO = "OpenVINOExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"

# Builds list this one as available, so it gets named, but it runs no standard operator.
AZURE = "AzureExecutionProvider"


class Traits(NamedTuple):
    install: str = "a build of ONNX Runtime that has it"
    gpu: str | None = None  # Whose GPU it runs on, or "any".
    compiles: bool = False  # It compiles whole subgraphs, and makes its own fusions.
    cache_option: str | None = None  # The option that names a folder for what it compiled.
    cache_switches: tuple[str, ...] = ()  # Options that must be on for it to use that folder.
    plugin: str | None = None  # A module that adds it to any build.


_KNOWN = {
    "CUDAExecutionProvider": Traits("onnxruntime-gpu", "nvidia"),
    TENSORRT: Traits(
        "onnxruntime-gpu",
        "nvidia",
        compiles=True,
        cache_option="trt_engine_cache_path",
        cache_switches=("trt_engine_cache_enable",),
    ),
    "MIGraphXExecutionProvider": Traits(
        "onnxruntime-migraphx", "amd", compiles=True, cache_option="migraphx_model_cache_dir"
    ),
    "ROCMExecutionProvider": Traits("onnxruntime-rocm", "amd"),
    "CoreMLExecutionProvider": Traits(
        "onnxruntime on macOS", "apple", compiles=True, cache_option="ModelCacheDirectory"
    ),
    "DmlExecutionProvider": Traits("onnxruntime-directml", "any"),
    OPENVINO: Traits("onnxruntime-openvino", compiles=True, cache_option="cache_dir"),
    WEBGPU: Traits("onnxkiln[webgpu]", "any", plugin="onnxruntime_ep_webgpu"),
}


def traits(name: str) -> Traits:
    return _KNOWN.get(name, Traits())


def accelerators(providers: Sequence[Provider]) -> list[Provider]:
    """The providers that would be given nodes before the CPU takes the rest."""
    names = [name for name, _ in providers]
    ahead = providers[: names.index(CPU)] if CPU in names else providers
    return [provider for provider in ahead if provider[0] != AZURE]


def obstacle(name: str) -> str | None:
    """Why a provider cannot be used, as far as that shows without a model. Loads its plugin."""
    ort, known = runtime(), traits(name)
    if name in ort.get_available_providers():
        return None
    if known.plugin:
        return _register_plugin(name, known.plugin)
    return (
        f"{name} is not part of this build of ONNX Runtime, which has "
        f"{', '.join(ort.get_available_providers())}. Install {known.install}."
    )


@functools.cache
def _register_plugin(name: str, module: str) -> str | None:
    ort = runtime()
    try:
        path = importlib.import_module(module).get_library_path()
        ort.register_execution_provider_library(name, path)
    except ImportError:
        return f"{name} is not installed. Run `pip install '{traits(name).install}'`."
    except Exception as error:  # ONNX Runtime's errors have no base class of their own.
        return f"the plugin for {name} does not load: {error}"
    if all(device.ep_name != name for device in ort.get_ep_devices()):
        return f"{name} finds no device that it can use"
    return None


def with_cache(provider: Provider, folder: Path) -> Provider:
    """Have the provider keep what it compiles in `folder`, unless the user chose a place."""
    name, options = provider
    known = traits(name)
    if known.cache_option is None or known.cache_option in options:
        return provider
    (folder / name).mkdir(parents=True, exist_ok=True)
    ours = dict.fromkeys(known.cache_switches, "True") | {
        known.cache_option: utf8_path(folder / name)
    }
    return name, ours | dict(options)


def preload_libraries(providers: Sequence[Provider]) -> None:
    """Load the CUDA and cuDNN that pip installed, which the system's loader does not find."""
    if any(traits(name).gpu == "nvidia" for name, _ in providers):
        _preload_cuda()


@functools.cache
def _preload_cuda() -> None:
    with redirect_stdout(sys.stderr):  # It prints what it misses.
        runtime().preload_dlls()


def runs_on_gpu(provider: Provider) -> bool:
    name, options = provider
    if name == OPENVINO:
        return "GPU" in options.get("device_type", "")
    return traits(name).gpu is not None


def device_facts(provider: Provider) -> list[str]:
    """The device and the driver that a provider's compiled cache and its check are tied to."""
    name, vendor = provider[0], traits(provider[0]).gpu
    facts = gpus(vendor)
    if runs_on_gpu(provider) and vendor in (None, "any"):
        facts = [*gpus("nvidia"), *gpus("apple"), *display_drivers()]
    if name == TENSORRT:  # It is installed apart, and refuses the engines of its other versions.
        for library in ("libnvinfer.so.10", "nvinfer_10.dll"):
            with suppress(OSError, AttributeError):
                facts.append(f"TensorRT {ctypes.CDLL(library).getInferLibVersion()}")
    return facts
