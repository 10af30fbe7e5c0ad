"""The systems and CPUs that a library can be made for."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from onnxkiln.base.cpu import Cpu, host_cpu, native_obstacle, resolve_cpu
from onnxkiln.base.errors import InputError, UnsupportedError
from onnxkiln.base.formats import Precision


class System(NamedTuple):
    name: str
    platform: str  # As `sys.platform` spells it.
    file_name: str
    zig_target: str = ""  # It names the oldest version that the library runs on.
    sources: tuple[str, ...] = ()  # The files in c/ that call this system.
    link_flags: tuple[str, ...] = ()


WEB = System("web", "web", "{}.mjs")
_UCRT_PARTS = "convert", "environment", "heap", "math", "private", "stdio", "string", "time"
SYSTEMS = (
    System(
        "linux",
        "linux",
        "lib{}.so",
        "linux-gnu.2.17",
        ("posix.c", "posix_snapshot.c", "cgroups.c"),
        # Without -Bsymbolic, a library's calls of its own functions could reach another model's.
        ("-Wl,-soname,lib{name}.so", "-Wl,-Bsymbolic", "-Wl,-z,defs", "-lm", "-lpthread", "-ldl"),
    ),
    System(
        "windows",
        "win32",
        "{}.dll",
        "windows-gnu",
        ("windows.c",),
        # Zig takes a minute to build MinGW's libraries, and Python uses Windows' own maths too.
        (
            *("-nostdlib", "-D_UCRT", "-isystem", "{zig}/lib/libc/include/any-windows-any"),
            *(
                "-lkernel32",
                *(f"-lapi-ms-win-crt-{part}-l1-1-0" for part in _UCRT_PARTS),
            ),
        ),
    ),
    System(
        "macos",
        "darwin",
        "lib{}.dylib",
        "macos.11.0",
        ("posix.c", "posix_snapshot.c"),
        ("-Wl,-install_name,@rpath/lib{name}.dylib",),
    ),
    WEB,
)


def system_named(name: str | None) -> System:
    """None means the system of this machine."""
    for system in SYSTEMS:
        if system.name == name or (name is None and system.platform == sys.platform):
            return system
    known = ", ".join(system.name for system in SYSTEMS)
    raise InputError(f"system must be one of {known}, not {name!r}")


def default_cpus(system: System, precision: Precision, is_quantized: bool) -> list[str]:
    """The two common levels, and the one with the dot products that the model can use."""
    if system == WEB:
        return ["relaxed-simd", "simd128"]
    is_here = system.platform == sys.platform
    if host_cpu().is_arm if is_here else system.name == "macos":
        base = ["armv8.2-a" if system.name == "macos" else "armv8-a"]
        int8, bf16 = "armv8.2-a", "armv8.6-a"
    else:
        base, int8, bf16 = ["x86-64-v3", "x86-64-v4"], "x86-64-v4-vnni", "x86-64-v4-bf16"
    uses_integers = is_quantized or precision in (Precision.INT8, Precision.INT16, Precision.AUTO)
    return base + [int8] * uses_integers + [bf16] * (precision is Precision.BF16)


def resolve_cpus(names: Sequence[str], system: System) -> list[Cpu]:
    """Each CPU once, the best first."""
    cpus = {resolve_cpu(f"{resolve_cpu(name).name}@{system.platform}") for name in names}
    for cpu in cpus:
        if cpu.is_wasm and system != WEB:
            raise InputError(f'cpu "{cpu.name}" is WebAssembly, so it needs system="web"')
        if system == WEB and not cpu.is_wasm:
            raise InputError(f'for the web, cpu must be relaxed-simd or simd128, not "{cpu.name}"')
    if len({cpu.triple for cpu in cpus}) > 1:
        raise InputError(
            f"one library serves one architecture, so export twice for {', '.join(names)}"
        )
    for cpu in cpus:
        if obstacle := native_obstacle(cpu):
            raise UnsupportedError(obstacle)
    return sorted(cpus, key=lambda cpu: len(cpu.features), reverse=True)
