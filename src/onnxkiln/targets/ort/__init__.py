"""The `ort` target: a rewritten graph on ONNX Runtime, with any of its providers.

For this CPU the entry holds ONNX Runtime's own optimized graph and its packed weights, which are
then mapped instead of copied. For a named CPU, or another provider, it holds our rewritten graph
and whatever that provider compiled.
"""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from onnxkiln.base.cpu import host_cpu, host_features, host_model
from onnxkiln.base.errors import DeviceError
from onnxkiln.base.options import Options
from onnxkiln.base.ort import Provider, runtime
from onnxkiln.engine.ort import OrtRunner
from onnxkiln.store.files import Files
from onnxkiln.targets.ort.devices import gpus
from onnxkiln.targets.ort.opening import PreparedFiles, runner_for
from onnxkiln.targets.ort.providers import accelerators, device_facts, obstacle, traits
from onnxkiln.targets.target import Capabilities, Json

if TYPE_CHECKING:
    from onnxkiln.targets.job import Built, Job

CAPABILITIES = Capabilities(
    lockstep=False, threads_per_run=False, machine_code=False, providers=True
)

# The flags by which ONNX Runtime chooses kernels, and with them the layout of packed weights.
_VECTOR_FLAGS = (
    "amx",
    "asimd",
    "avx",
    "bf16",
    "dotprod",
    "f16c",
    "fma",
    "i8mm",
    "sme",
    "sse4",
    "sve",
)


def facts(options: Options) -> Json:
    providers = usable_providers(options)
    return {
        "onnxruntime": runtime().__version__,
        "cpu": None if _is_portable(options) else _cpu_features(),
        "devices": {provider[0]: device_facts(provider) for provider in providers},
    }


def fits(stored: Json, here: Json) -> bool:
    return stored in (here, {**here, "cpu": None})


def requires_device(options: Options) -> bool:
    """If the host has the GPU, failing to use it is an error, which a fallback would hide."""
    if options.require_device is not None:
        return options.require_device
    return any(gpus(traits(name).gpu) for name, _ in accelerators(options.providers))


def prepare(job: "Job", folder: Path) -> "Built":
    from onnxkiln.targets.ort.build import build

    providers = usable_providers(job.options)
    return build(job, folder, providers, prepack=not providers and not _is_portable(job.options))


def open_runner(files: Files, details: Json, options: Options, threads: int) -> OrtRunner:
    prepared = PreparedFiles(files, usable_providers(options))
    runner = runner_for(
        prepared.open,
        prepared.read_graph,
        optimize=not details["prepacked"],
        exact_int8=details["exact_int8"],
        has_loop=details["has_loop"],
    )
    runner.session(threads)  # A model that does not open must fail now, and not at its first run.
    return runner


def usable_providers(options: Options) -> list[Provider]:
    """The requested providers that work here. With `require_device` all must, and else one."""
    wanted = accelerators(options.providers)
    obstacles = {name: why for name, _ in wanted if (why := obstacle(name))}
    if obstacles and (options.require_device or len(obstacles) == len(wanted)):
        raise DeviceError(next(iter(obstacles.values())))
    return [provider for provider in wanted if provider[0] not in obstacles]


def _is_portable(options: Options) -> bool:
    """ONNX Runtime packs only for the CPU that it runs on, so for a named one nothing is packed."""
    name = options.cpu or os.environ.get("ONNXKILN_CPU") or "native"
    return name not in ("native", "host") and not accelerators(options.providers)


def _cpu_features() -> str:
    flags = sorted(flag for flag in host_features() if flag.startswith(_VECTOR_FLAGS))
    return " ".join([host_cpu().triple, *(flags or [host_model()])])
