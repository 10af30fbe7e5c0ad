"""Writes the C source that holds one model: its code, and the tables that c/engine.h declares."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from onnxkiln.base.cpu import CPUID_BITS, Cpu
from onnxkiln.base.specs import TensorSpec
from onnxkiln.compiler.llvm.isa import isa_for
from onnxkiln.compiler.runtime.library import linked_runtime
from onnxkiln.engine.header import ONNX_TYPES, Linked
from onnxkiln.engine.memory import STUB_BYTES
from onnxkiln.engine.records import encode, replaced
from onnxkiln.exporting.weights import Relocated, WeightsFile
from onnxkiln.targets.manifest import Interface


class Build(NamedTuple):
    cpu: Cpu
    plan: Relocated


class ModelSource:
    """The code goes into files in `folder`, which the source includes."""

    def __init__(self, interface: Interface, folder: Path) -> None:
        self._interface, self._folder = interface, folder
        self._definitions = ['#include "engine.h"']
        self._arrays: dict[tuple[str, str], str] = {}

    def text(self, name: str, builds: Sequence[Build], stamp: bytes, weights: WeightsFile) -> str:
        checksums = weights.checksums()
        inputs, outputs = self._interface.inputs, self._interface.outputs
        stream = builds[0].plan.header.stream
        states = stream.states if stream else ()
        fed, feeding = {state.input for state in states}, {state.output for state in states}
        input_specs = [self._spec(spec, n in fed) for n, spec in enumerate(inputs)]
        output_specs = [self._spec(spec, n in feeding) for n, spec in enumerate(outputs)]
        export = _struct(
            name=_string(name),
            weights_stamp=_bytes(stamp),
            weights_bytes=weights.size,
            checksums=self._array("uint64_t", (f"{n}u" for n in checksums)),
            inputs=self._array("kiln_spec", input_specs),
            input_count=len(inputs),
            outputs=self._array("kiln_spec", output_specs),
            output_count=len(outputs),
            builds=self._array("Build", (self._build(each, len(checksums)) for each in builds)),
            build_count=len(builds),
        )
        return "\n".join([*self._definitions, f"const Export exported = {export};\n"])

    def _array(self, kind: str, items: Iterable[object]) -> str:
        """Define an array, once however often it is asked for, and return its name."""
        # C has no empty arrays, and a pointer to one element serves as well.
        values = ", ".join(map(str, items)) or "0"
        if (kind, values) not in self._arrays:
            name = self._arrays[kind, values] = f"array_{len(self._arrays)}"
            self._definitions.append(f"static {kind} const {name}[] = {{{values}}};")
        return self._arrays[kind, values]

    def _spec(self, spec: TensorSpec, is_state: bool) -> str:
        shape = spec.shape or ()
        return _struct(
            name=_string(spec.name),
            dtype=ONNX_TYPES[spec.dtype.name],
            rank=len(shape),
            shape=self._integers(size if isinstance(size, int) else -1 for size in shape),
            axis_names=self._strings(size if isinstance(size, str) else "" for size in shape),
            optional=int(spec.optional),
            is_state=int(is_state),
            keys=self._keys(spec.name) if spec.name in self._interface.map_keys else "NULL",
        )

    def _keys(self, output: str) -> str:
        keys = self._interface.map_keys[output]
        are_strings = any(isinstance(key, str) for key in keys)
        data = self._strings(keys) if are_strings else self._integers(keys)
        tensor = _struct(
            name=_string(output),
            dtype=ONNX_TYPES["object" if are_strings else "int64"],
            rank=1,
            shape=self._integers([len(keys)]),
            data=f"(void *){data}",
        )
        return self._array("kiln_tensor", [tensor])

    def _strings(self, texts: Iterable[str]) -> str:
        return self._array("const char *", map(_string, texts))

    def _integers(self, numbers: Iterable[int]) -> str:
        return self._array("int64_t", (f"{n % 2**64}u" for n in numbers))

    def _build(self, build: Build, block_count: int) -> str:
        cpu, (header, blocks) = build
        runtime = linked_runtime(isa_for(cpu), for_export=True)
        nothing = memoryview(b"")  # The code lies among the library's own.
        without_code = replaced(
            header,
            kernels=Linked(nothing, {}, {}),
            runtime=Linked(nothing, runtime.exports, {}),
            steps={},
        )
        return _struct(
            cpu=_string(cpu.name),
            features=self._array("Feature", [*map(_feature, sorted(cpu.features)), "{0}"]),
            header=f"(const Header *){self._included(encode(without_code), 3)}",
            kernels=self._code(header.kernels, cpu),
            runtime=self._code(runtime, cpu),
            is_block_used=self._array("uint8_t", (int(n in blocks) for n in range(block_count))),
        )

    def _code(self, linked: Linked, cpu: Cpu) -> str:
        """Put linked code among the library's own, with jumps in place of its stubs."""
        imports = sorted(linked.imports, key=linked.imports.__getitem__)
        jumps = [f"{_jump(function, cpu)}\n.balign {STUB_BYTES}" for function in imports]
        return self._included(linked.code[: len(linked.code) - STUB_BYTES * len(jumps)], 12, jumps)

    def _included(
        self, data: bytes | memoryview, log_alignment: int, then: Sequence[str] = ()
    ) -> str:
        name = f"included_{len(self._definitions)}"
        (self._folder / name).write_bytes(data)
        lines = [".text", f".p2align {log_alignment}", f"{name}:", f'.incbin "{name}"', *then]
        assembly = _string("\n".join(lines))
        self._definitions += [
            f"__asm__({assembly});",
            f'extern const char {name}[] __asm__("{name}") __attribute__((visibility("hidden")));',
        ]
        return name


def _feature(name: str) -> str:
    return _struct(name=_string(name), **(CPUID_BITS[name]._asdict() if name in CPUID_BITS else {}))


def _jump(function: str, cpu: Cpu) -> str:
    prefix = "_" if cpu.triple.endswith("darwin") else ""
    return f"{'b' if cpu.is_arm else 'jmp'} {prefix}{function}"


def _struct(**fields: object) -> str:
    return "\n  {" + ", ".join(f".{name} = {value}" for name, value in fields.items()) + "}"


def _string(text: str) -> str:
    return _bytes(text.encode())


def _bytes(data: bytes) -> str:
    plain = (chr(n) if 32 <= n < 127 and n not in b'"\\?' else f"\\{n:03o}" for n in data)
    return f'"{"".join(plain)}"'
