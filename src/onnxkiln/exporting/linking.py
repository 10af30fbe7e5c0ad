"""Compiles the C host with a model's tables, and links them into a shared library."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from onnxkiln.base.cpu import Cpu
from onnxkiln.base.errors import KilnError
from onnxkiln.base.extras import library
from onnxkiln.base.system import user_cache_folder
from onnxkiln.exporting.layout import layout_text
from onnxkiln.exporting.platforms import SYSTEMS, System

SOURCES = Path(__file__).with_name("c")
_DECLARATION = re.compile(r"^KILN_API ([^(]*?)(kiln_\w+)\(([^)]*)\);", re.MULTILINE)
_PREFIXED = """
/* The same functions, for a program that links more than one model. */
#ifdef __cplusplus
extern "C" {{
#endif
{}
#ifdef __cplusplus
}}
#endif
"""
_FLAGS = ("-std=gnu11", "-O2", "-fvisibility=hidden", "-fPIC", "-w", "-s")


def find_zig() -> Path:
    return Path(library("ziglang").__file__).with_name("zig")


def header_text(name: str) -> str:
    """The interface, and each function again under a name that starts with the model's."""
    interface = (SOURCES / "kiln.h").read_text()
    declarations = "\n".join(
        f"{returns}{name}_{function}({' '.join(parameters.split())});"
        for returns, function, parameters in _DECLARATION.findall(interface)
    )
    return f"{interface}{_PREFIXED.format(declarations)}"


def _forwarders(name: str) -> str:
    definitions = []
    for returns, function, parameters in _DECLARATION.findall((SOURCES / "kiln.h").read_text()):
        arguments = (
            "" if parameters == "void" else ", ".join(re.findall(r"(\w+)(?:,|$)", parameters))
        )
        body = f"return {function}({arguments});"
        definitions.append(f"KILN_API {returns}{name}_{function}({parameters}) {{ {body} }}\n")
    return "".join(definitions)


def _shared_zig_cache() -> Path | None:
    """None if it cannot be written, as in a container whose user has no home."""
    folder = user_cache_folder().absolute() / "zig"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else None


def link_library(name: str, tables: str, system: System, cpu: Cpu, work: Path, path: Path) -> None:
    """`work` is a temporary folder, which holds the files that `tables` includes."""
    (work / "tables.c").write_text(tables + _forwarders(name))
    (work / "layout.h").write_text(layout_text())
    foreign = {file for each in SYSTEMS for file in each.sources} - {*system.sources}
    sources = [str(file) for file in sorted(SOURCES.glob("*.c")) if file.name not in foreign]
    flags = [flag.format(name=name, zig=find_zig().parent) for flag in system.link_flags]
    target = f"{cpu.triple.partition('-')[0]}-{system.zig_target}"
    import_library = path.with_suffix(".lib") if system.name == "windows" else None
    flags += [f"-Wl,--out-implib,{import_library.name}"] if import_library else []
    compile_library([*sources, "tables.c", *flags], target, work, path)
    if import_library:
        shutil.move(work / import_library.name, import_library)


def compile_library(arguments: Sequence[str], target: str, work: Path, path: Path) -> None:
    """Compile C files into the shared library `path`, in the temporary folder `work`."""
    command = [str(find_zig()), "cc", "-shared", "-target", target, *_FLAGS]
    command += [f"-I{SOURCES}", "-I.", *arguments, "-o", path.name]
    # Zig's shared cache then keeps only its own libraries, and nothing of the model.
    environment = {"ZIG_GLOBAL_CACHE_DIR": str(_shared_zig_cache() or work / "cache")}
    environment |= os.environ | {"ZIG_LOCAL_CACHE_DIR": str(work / "cache")}
    done = subprocess.run(command, cwd=work, env=environment, capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-2000:]
        raise KilnError(f"zig could not link {path.name}: {said}")
    shutil.move(work / path.name, path)
