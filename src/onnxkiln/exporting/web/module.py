"""Links one build of a model into a WebAssembly module.

The module imports its memory, the functions of its host (`env`) and JavaScript's `Math`. It exports
the runtime, and carries the image's header and the weights' stamp as custom sections.
"""

import functools
import subprocess
import tempfile
from pathlib import Path

from onnxkiln.base.errors import KilnError
from onnxkiln.compiler.llvm.wasm_objects import objects_in
from onnxkiln.engine.header import Header, Linked
from onnxkiln.engine.records import encode, replaced
from onnxkiln.exporting.layout import layout_text
from onnxkiln.exporting.linking import find_zig

MEMORY_BYTES = 1 << 32
STACK_BYTES = 256 << 10
MAGIC = b"\0asm\1\0\0\0"

_GLUE = Path(__file__).with_name("glue.c")
_COMPILER_FLAGS = ("--target=wasm32", "-O2", "-ffreestanding", "-matomics", "-mbulk-memory")
_LINKER_FLAGS = (
    *("--no-entry", "--import-memory", "--shared-memory", f"--max-memory={MEMORY_BYTES}"),
    *("--stack-first", "-z", f"stack-size={STACK_BYTES}", "--strip-all", "--compress-relocations"),
    *("--export=__stack_pointer", "--export=__heap_base", "--export=fill_host"),
)


def link_module(header: Header, stamp: bytes) -> bytes:
    """`header` finds its weights in the file that has this stamp."""
    objects = [memoryview(_glue_object()), *objects_in(header.runtime), *objects_in(header.kernels)]
    with tempfile.TemporaryDirectory(prefix="onnxkiln-") as work:
        names = [f"{number}.o" for number in range(len(objects))]
        for name, data in zip(names, objects, strict=True):
            Path(work, name).write_bytes(data)
        exports = [f"--export={name}" for name in header.runtime.exports]
        module = _zig(work, "wasm-ld", *_LINKER_FLAGS, *exports, *names)
    nothing = Linked(memoryview(b""), {}, {})
    stored = encode(replaced(header, kernels=nothing, runtime=nothing, steps={}))
    return module + _custom_section("header", stored) + _custom_section("stamp", stamp)


@functools.cache
def _glue_object() -> bytes:
    headers = find_zig().parent / "lib" / "include"
    with tempfile.TemporaryDirectory(prefix="onnxkiln-") as work:
        Path(work, "layout.h").write_text(layout_text())
        return _zig(work, "clang", *_COMPILER_FLAGS, "-isystem", headers, "-I.", "-c", _GLUE)


def _zig(work: str, *arguments: str | Path) -> bytes:
    """Run one of the tools inside zig, and return the file that it writes."""
    command = [find_zig(), *arguments, "-o", "output"]
    done = subprocess.run(command, cwd=work, capture_output=True, check=False)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[-2000:]
        raise KilnError(f"zig could not build the WebAssembly module: {said}")
    return Path(work, "output").read_bytes()


def _custom_section(name: str, data: bytes) -> bytes:
    content = _leb128(len(name)) + name.encode() + data
    return b"\0" + _leb128(len(content)) + content


def _leb128(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _leb128(number >> 7)


def custom_section(module: bytes, name: str) -> bytes:
    """The content of a section that `link_module` added."""
    at, label = len(MAGIC), _leb128(len(name)) + name.encode()
    while True:
        kind, length, shift = module[at], 0, 0
        while not shift or module[at] & 128:
            at, length, shift = at + 1, length | (module[at + 1] & 127) << shift, shift + 7
        content, at = module[at + 1 : at + 1 + length], at + 1 + length
        if kind == 0 and content.startswith(label):
            return content[len(label) :]
