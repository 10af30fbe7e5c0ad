"""Facts about CPUs: this one, and those that code can be built for."""

import contextlib
import functools
import math
import os
import sys
from pathlib import Path
from typing import NamedTuple

from onnxkiln.base.errors import InputError
from onnxkiln.base.system import cgroups, sysctl, windows_cpuid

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
    "armv8.2-a": ("aarch64", frozenset({"neon", "dotprod", "lse"})),
    "armv8.6-a": ("aarch64", frozenset({"neon", "dotprod", "lse", "bf16", "i8mm"})),
    "simd128": ("wasm32", frozenset({"simd128"})),
    "relaxed-simd": ("wasm32", frozenset({"simd128", "relaxed-simd"})),
}
_BF16 = frozenset({"avx512bf16", "bf16"})
EMULATED_BF16 = "emulated-bf16"  # Not a real feature: bf16 products are computed in float32.
_LLVM_NAMES = {
    "bmi1": "bmi",
    "abm": "lzcnt",
    "asimd": "neon",
    "asimddp": "dotprod",
    "atomics": "lse",
    "avx1.0": "avx",
}

_EAX, _EBX, _ECX, _EDX = range(4)
_YMM, _ZMM, _TILES = 0x06, 0xE6, 0x60000


class CpuidBit(NamedTuple):
    leaf: int
    subleaf: int
    word: int
    bit: int
    saved: int = 0  # The registers that the operating system must save, as bits of XCR0.


# For Windows and exported libraries. The last few matter to ONNX Runtime's packed weights.
CPUID_BITS = {
    "fma": CpuidBit(1, 0, _ECX, 12, _YMM),
    "movbe": CpuidBit(1, 0, _ECX, 22),
    "popcnt": CpuidBit(1, 0, _ECX, 23),
    "avx": CpuidBit(1, 0, _ECX, 28, _YMM),
    "f16c": CpuidBit(1, 0, _ECX, 29, _YMM),
    "lzcnt": CpuidBit(0x80000001, 0, _ECX, 5),
    "bmi": CpuidBit(7, 0, _EBX, 3),
    "avx2": CpuidBit(7, 0, _EBX, 5, _YMM),
    "bmi2": CpuidBit(7, 0, _EBX, 8),
    "avx512f": CpuidBit(7, 0, _EBX, 16, _ZMM),
    "avx512dq": CpuidBit(7, 0, _EBX, 17, _ZMM),
    "avx512cd": CpuidBit(7, 0, _EBX, 28, _ZMM),
    "avx512bw": CpuidBit(7, 0, _EBX, 30, _ZMM),
    "avx512vl": CpuidBit(7, 0, _EBX, 31, _ZMM),
    "avx512vnni": CpuidBit(7, 0, _ECX, 11, _ZMM),
    "avxvnni": CpuidBit(7, 1, _EAX, 4, _YMM),
    "avx512bf16": CpuidBit(7, 1, _EAX, 5, _ZMM),
    "sse4.1": CpuidBit(1, 0, _ECX, 19),
    "avx512fp16": CpuidBit(7, 0, _EDX, 23, _ZMM),
    "avxvnniint8": CpuidBit(7, 1, _EDX, 4, _YMM),
    "amx-bf16": CpuidBit(7, 0, _EDX, 22, _TILES),
    "amx-int8": CpuidBit(7, 0, _EDX, 25, _TILES),
}


class Cpu(NamedTuple):
    """A level of an architecture, on an operating system."""

    triple: str
    name: str
    features: frozenset[str]

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def is_arm(self) -> bool:
        return self.architecture == "aarch64"

    @property
    def is_wasm(self) -> bool:
        return self.architecture == "wasm32"

    @property
    def is_windows(self) -> bool:
        return self.triple.endswith("win32")

    @property
    def full_name(self) -> str:
        """A name that `resolve_cpu` takes for this CPU on any machine."""
        return f"{self.name}@{self.triple.partition('-')[2]}"

    def runs_on(self, other: "Cpu") -> bool:
        """Whether code built for this CPU runs on `other`."""
        return self.triple == other.triple and self.features <= other.features


@functools.cache
def host_cpu() -> Cpu:
    """The highest level that this machine reaches."""
    architecture = _architecture()
    present = host_features()
    if architecture == "aarch64":  # Not every system lists NEON, and macOS lists nothing.
        present |= _apple_features() if sys.platform == "darwin" else {"neon"}
    triple = f"{architecture}-{sys.platform}"
    for name, (family, features) in reversed(_LEVELS.items()):
        if family == architecture and features <= present:
            return Cpu(triple, name, features)
    return Cpu(triple, architecture, frozenset())


@functools.cache
def host_features() -> frozenset[str]:
    """All the features of this CPU that the system lists, by LLVM's names."""
    names = _listed_features().lower().replace("_", "").split()
    return frozenset(_LLVM_NAMES.get(name, name) for name in names)


@functools.cache
def host_l2_bytes() -> int | None:
    """The size of the second level of cache. Only Linux is asked."""
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) << 10
    except (OSError, ValueError):
        return None


def host_model() -> str:
    """The CPU's make and model, for systems that do not list the features of Arm CPUs."""
    if sys.platform == "darwin":
        return sysctl("machdep.cpu.brand_string")
    return os.environ.get("PROCESSOR_IDENTIFIER", "")


def _apple_features() -> set[str]:
    """Every Mac with an Arm CPU has the first three. The others came with the M2."""
    asked = {name for name in ("bf16", "i8mm") if sysctl(f"hw.optional.arm.FEAT_{name.upper()}")}
    return {"neon", "dotprod", "lse"} | asked


def _architecture() -> str:
    name = os.uname().machine if hasattr(os, "uname") else os.environ["PROCESSOR_ARCHITECTURE"]
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name.lower(), name)


def _listed_features() -> str:
    """LLVM is asked last, since importing it takes longer than the rest of a warm start."""
    if sys.platform == "darwin":
        lists = ("features", "leaf7_features", "extfeatures")
        return " ".join(sysctl(f"machdep.cpu.{name}") for name in lists)
    if sys.platform == "win32" and _architecture() == "x86_64":
        return " ".join(_features_from_cpuid())
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open("rb") as lines:
        for line in lines:
            if line.startswith((b"flags", b"Features")):
                return line.decode().partition(":")[2]
    import llvmlite.binding as llvm

    try:
        return " ".join(name for name, there in llvm.get_host_cpu_features().items() if there)
    except RuntimeError:
        return ""


def _features_from_cpuid() -> list[str]:
    try:
        cpuid, saved = windows_cpuid()
    except OSError:  # A process that may not run generated code.
        return []
    return [
        name
        for name, (leaf, subleaf, word, bit, needed) in CPUID_BITS.items()
        if leaf <= cpuid(leaf & 0x80000000, 0)[_EAX]
        and cpuid(leaf, subleaf)[word] >> bit & 1
        and saved & needed == needed
    ]


def resolve_cpu(name: str | None) -> Cpu:
    """The CPU that `name` stands for, or else `ONNXKILN_CPU`, or else this one."""
    name = name or os.environ.get("ONNXKILN_CPU") or "native"
    if name in ("native", "host"):
        return host_cpu()
    name, _, platform = name.partition("@")
    if name not in _LEVELS:
        raise InputError(f'cpu "{name}" is not known. Choose from native, {", ".join(_LEVELS)}.')
    architecture, features = _LEVELS[name]
    platform = "web" if architecture == "wasm32" else platform or sys.platform
    return Cpu(f"{architecture}-{platform}", name, features)


def stand_in_for(cpu: Cpu) -> Cpu:
    """A CPU whose code runs on this machine, and whose rounding is closest to that of `cpu`."""
    host = host_cpu()
    if cpu.features <= host.features:
        return cpu._replace(triple=host.triple)
    if not cpu.features & _BF16:
        return host._replace(features=host.features - _BF16)
    if host.features & _BF16 or not host.features:
        return host
    return Cpu(host.triple, f"{host.name} with emulated bf16", host.features | {EMULATED_BF16})


def native_obstacle(cpu: Cpu) -> str | None:
    """Why the native engine cannot run on `cpu`, if it cannot."""
    if cpu.is_windows and cpu.is_arm:
        return "the native engine does not run on Windows for Arm"
    if not cpu.features:
        return f"the native engine needs AVX2 or NEON, and this {cpu.name} CPU has neither"
    return None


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
