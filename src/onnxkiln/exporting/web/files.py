"""The files of a web export, beside its weights and NAME.onnx."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxkiln.base.cpu import Cpu
from onnxkiln.base.errors import UnsupportedError
from onnxkiln.base.formats import Precision
from onnxkiln.engine.header import Header
from onnxkiln.exporting import weights
from onnxkiln.exporting.web import script
from onnxkiln.exporting.web.module import MAGIC, MEMORY_BYTES, link_module
from onnxkiln.targets.manifest import Interface

# The rest of the memory is for the stacks, the scratch space and a small run.
MOST_WEIGHT_BYTES = MEMORY_BYTES - (64 << 20)

_SCRIPTS = ("d.mts", "alias.mjs", "d.ts", "mjs")
# An engine that lacks relaxed SIMD cannot compile this.
_RELAXED_PROBE = """(module (func (export "probe") (result i32)
    (f32.eq (f32.const 10) (f32x4.extract_lane 3 (f32x4.relaxed_madd
        (f32x4.splat (f32.const 2)) (f32x4.splat (f32.const 3)) (f32x4.splat (f32.const 4)))))))"""


def module_name(name: str, cpu: Cpu) -> str:
    return f"{name}.{cpu.name}.wasm"


def marks(name: str, cpus: Sequence[Cpu]) -> dict[str, bytes]:
    """For each file, a pattern that only an export's own file matches."""
    module = rb"(?s)\A" + re.escape(MAGIC) + b".*" + weights.MAGIC
    text = rb"\A" + re.escape(script.MARK.encode())
    modules = {module_name(name, cpu): module for cpu in cpus}
    return modules | {f"{name}.{suffix}": text for suffix in _SCRIPTS}


def refuse_oversized_source(source: Path, precision: Precision) -> None:
    """Refuse before any work a model whose weights cannot fit, however well they are packed."""
    from onnxkiln.graph.io.read import read_model

    least = 0
    for graph in read_model(source).graphs():
        for value in graph.initializers.values():
            if (tensor := value.const_value) is not None and value.uses():
                is_kept = precision is Precision.F32 or not tensor.dtype.is_floating_point()
                least += tensor.nbytes if is_kept else tensor.size
    refuse_oversized(least)


def refuse_oversized(weight_bytes: int) -> None:
    if weight_bytes > MOST_WEIGHT_BYTES:
        raise UnsupportedError(
            f"the weights take {weight_bytes / 2**30:.2f} GiB, and WebAssembly has 4 GiB for them "
            'and for a run. Export with precision="int8", or use a quantized model.'
        )


def write_files(
    name: str,
    folder: Path,
    interface: Interface,
    builds: Mapping[Cpu, Header],
    summary: script.WeightsSummary,
    wrapper: bytes,
) -> None:
    """The best build comes first, and `wrapper` is NAME.onnx."""
    import wasmtime

    listed = []
    for cpu, header in builds.items():
        (folder / module_name(name, cpu)).write_bytes(link_module(header, summary.stamp))
        probe = bytes(wasmtime.wat2wasm(_RELAXED_PROBE)) if "relaxed-simd" in cpu.features else None
        listed.append(script.WebBuild(module_name(name, cpu), probe))
    for file, text in script.script_files(
        name, interface, header, listed, summary, wrapper
    ).items():
        (folder / file).write_text(text, "utf-8", newline="\n")
