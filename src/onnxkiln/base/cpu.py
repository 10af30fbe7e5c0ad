"""Facts about CPUs: this one, and those that code can be built for."""

import contextlib
import functools
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

from onnxkiln.base.errors import InputError
from onnxkiln.base.system import cgroups, sysctl

_V3 = frozenset({"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "popcnt"})
_V4 = _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}

# Code uses these features and no others, so one entry serves every CPU that has them.
_LEVELS = {
    "x86-64-v3": ("x86_64", _V3),
    "x86-64-v3-vnni": ("x86_64", _V3 | {"avxvnni"}),
    "x86-64-v4": ("x86_64", _V4),
    "x86-64-v4-vnni": ("x86_64", _V4 | {"avx512vnni"}),
    "x86-64-v4-bf16": ("x86_64", _V4 | {"avx512vnni", "avx512bf16"}),
    "armv8-a": ("aarch64", frozenset({"neon"})),
    "armv8.2-a": ("aarch64", frozenset({"neon", "dotprod"})),
    "armv8.6-a": ("aarch64", frozenset({"neon", "dotprod", "bf16"})),
}
_LLVM_NAMES = {
    "bmi1": "bmi",
    "abm": "lzcnt",
    "asimd": "neon",
    "asimddp": "dotprod",
    "avx1.0": "avx",
}


class Cpu(NamedTuple):
    """A level of an architecture, on an operating system."""

    triple: str
    name: str
    features: frozenset[str]

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith("aarch64")

    def runs_on(self, other: "Cpu") -> bool:
        """Whether code built for this CPU runs on `other`."""
        return self.triple == other.triple and self.features <= other.features


@functools.cache
def host_cpu() -> Cpu:
    """The highest level that this machine reaches."""
    architecture = _architecture()
    present = host_features()
    if architecture == "aarch64":  # Not every system lists them.
        present |= {"neon", "dotprod"} if sys.platform == "darwin" else {"neon"}
    triple = f"{architecture}-{sys.platform}"
    for name, (family, features) in reversed(_LEVELS.items()):
        if family == architecture and features <= present:
            return Cpu(triple, name, features)
    return Cpu(triple, architecture, frozenset())


@functools.cache
def host_features() -> frozenset[str]:
    """All the features of this CPU that the system tells, by LLVM's names."""
    names = _listed_features().lower().replace("_", "").split()
    return frozenset(_LLVM_NAMES.get(name, name) for name in names)


def host_model() -> str:
    """The CPU's make and model, for systems that do not list the features of Arm CPUs."""
    if sys.platform == "darwin":
        return sysctl("machdep.cpu.brand_string")
    return os.environ.get("PROCESSOR_IDENTIFIER", "")


def _architecture() -> str:
    name = os.uname().machine if hasattr(os, "uname") else os.environ["PROCESSOR_ARCHITECTURE"]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name.lower(), name)


def _listed_features() -> str:
    """LLVM is asked last, since importing it takes longer than the rest of a warm start."""
    if sys.platform == "darwin":
        lists = ("features", "leaf7_features", "extfeatures")
        return " ".join(sysctl(f"machdep.cpu.{name}") for name in lists)
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open("rb") as lines:
        for line in lines:
            if line.startswith((b"flags", b"Features")):
                return line.decode().partition(":")[2]
    import llvmlite.binding as llvm

    try:
        return " ".join(name for name, there in llvm.get_host_cpu_features().items() if there)
    except RuntimeError:
        return ""


def resolve_cpu(name: str | None) -> Cpu:
    """The CPU that `name` stands for, or else `ONNXKILN_CPU`, or else this one."""
    name = name or os.environ.get("ONNXKILN_CPU") or "native"
    if name in ("native", "host"):
        return host_cpu()
    if name not in _LEVELS:
        raise InputError(f'cpu "{name}" is not known. Choose from native, {", ".join(_LEVELS)}.')
    architecture, features = _LEVELS[name]
    return Cpu(f"{architecture}-{host_cpu().triple.partition('-')[2]}", name, features)


def native_obstacle(cpu: Cpu) -> str | None:
    """Why the native engine cannot run on `cpu`, if it cannot."""
    if cpu.triple.endswith("win32"):
        return "the native engine does not run on Windows"
    if not cpu.features:
        return f"the native engine needs AVX2 or NEON, and this {cpu.name} CPU has neither"
    return None


def lacks_precision(cpu: Cpu, precision: str) -> str | None:
    """Why the native engine cannot compute in `precision` on `cpu`, if it cannot."""
    wanted = {"bf16": {"avx512bf16", "bf16"}, "int8": {"avx512vnni", "avxvnni", "dotprod"}}
    if precision == "f32" or cpu.features & wanted.get(precision, set()):
        return None
    if precision not in wanted:
        return f"the native engine does not compute in {precision}"
    return f"{cpu.name} has no {precision} dot-product instructions"


def usable_cores() -> int:
    """How many threads can run at once, given the affinity mask and the cgroup's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([cores, *_quotas()])


@functools.cache
def _quotas(root: Path = Path("/")) -> list[int]:
    """The CPU quotas in cores, from version 2 of cgroups and from version 1."""
    quotas = []
    for folder in cgroups("cpu", root):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                text = b" ".join((folder / name).read_bytes() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas
