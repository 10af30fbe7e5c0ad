"""Describes what this machine can run. Whatever is missing is part of the answer."""

import importlib.metadata
import platform
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike

from onnxkiln import __version__
from onnxkiln.base.cpu import Cpu, host_cpu, native_obstacle, resolve_cpu, usable_cores
from onnxkiln.base.errors import KilnError
from onnxkiln.base.ort import CPU, runtime
from onnxkiln.store.cache import Cache
from onnxkiln.store.pruning import list_entries, size_limit
from onnxkiln.targets.ort.devices import gpus
from onnxkiln.targets.ort.providers import WEBGPU, obstacle

_LIBRARIES = ("numpy", "llvmlite", "onnx", "onnx-ir")


@dataclass(frozen=True)
class TargetStatus:
    usable: bool
    reason: str | None = None  # Why it is not.


@dataclass(frozen=True)
class CacheStatus:
    path: str
    writable: bool
    entries: int
    bytes: int
    limit: int | None


@dataclass(frozen=True)
class Diagnosis:
    versions: dict[str, str | None]  # None for what is not installed.
    system: str
    cpu: str
    cpu_features: tuple[str, ...]
    cores: int
    gpus: tuple[str, ...]
    targets: dict[str, TargetStatus]
    providers: tuple[str, ...]
    onnxruntime_installs: dict[str, str]  # Every distribution that installs that module.
    cache: CacheStatus
    problems: tuple[str, ...]


def doctor(*, cache_dir: str | PathLike[str] | None = None) -> Diagnosis:
    """Report the CPU, the usable targets and providers, the cache, and what looks wrong."""
    problems: list[str] = []
    targets = {
        "native": _status(_native_obstacle),
        "ort": _status(lambda: obstacle(CPU)),
        "webgpu": _status(lambda: obstacle(WEBGPU)),
    }
    ort = runtime() if targets["ort"].usable else None
    if ort is None:
        problems.append("without ONNX Runtime, prepared models cannot be checked")
    installs = _onnxruntime_installs()
    if len(installs) > 1:
        problems.append(
            f"{' and '.join(installs)} clash: each installs the module onnxruntime. "
            f"Run `pip uninstall {' '.join(installs)}`, and then install one of them."
        )
    try:
        cpu = host_cpu()
    except (ImportError, OSError):  # Without llvmlite, which the status of `native` tells.
        cpu = Cpu("", platform.machine(), frozenset())
    return Diagnosis(
        versions={
            "onnxkiln": __version__,
            "python": platform.python_version(),
            **{name: _version(name) for name in _LIBRARIES},
            "onnxruntime": ort.__version__ if ort else None,
        },
        system=platform.platform(),
        cpu=cpu.name,
        cpu_features=tuple(sorted(cpu.features)),
        cores=usable_cores(),
        gpus=tuple(gpu for vendor in ("nvidia", "amd", "apple") for gpu in gpus(vendor)),
        targets=targets,
        providers=tuple(ort.get_available_providers()) if ort else (),
        onnxruntime_installs=installs,
        cache=_cache_status(Cache(cache_dir), problems),
        problems=tuple(problems),
    )


def _status(find_obstacle: Callable[[], str | None]) -> TargetStatus:
    try:
        reason = find_obstacle()
    except (KilnError, ImportError, OSError) as error:
        reason = str(error)
    return TargetStatus(reason is None, reason)


def _native_obstacle() -> str | None:
    importlib.import_module("llvmlite.binding")
    cpu = resolve_cpu(None)
    if not cpu.runs_on(host_cpu()):
        return f"ONNXKILN_CPU names {cpu.name}, and this CPU cannot run code built for that"
    return native_obstacle(cpu)


def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _onnxruntime_installs() -> dict[str, str]:
    """Plugins and extensions have modules of their own, and so do not count."""
    installs = {}
    for found in importlib.metadata.distributions():
        name = found.name or ""
        if not name.startswith(("onnxruntime", "ort")):
            continue
        modules = {line.partition("/")[0] for line in (found.read_text("RECORD") or "").split()}
        if "onnxruntime" in modules or (not modules and name.startswith("onnxruntime")):
            installs[name] = found.version
    return dict(sorted(installs.items()))


def _cache_status(cache: Cache, problems: list[str]) -> CacheStatus:
    reason = cache.obstacle()
    if reason:
        problems.append(f"nothing can be stored in the cache at {cache.root}: {reason}")
    try:
        limit = size_limit()
    except KilnError as error:
        limit = None
        problems.append(str(error))
    entries = list_entries(cache)
    return CacheStatus(
        str(cache.root), reason is None, len(entries), sum(each.size for each in entries), limit
    )
