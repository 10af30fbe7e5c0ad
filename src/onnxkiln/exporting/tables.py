"""Writes the C source that holds one model: its code, and the tables that c/engine.h declares."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.cpu import CPUID_BITS, Cpu
from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.state import SIZES
from onnxkiln.engine.failures import describe_failure
from onnxkiln.engine.image import Image
from onnxkiln.engine.memory import STUB_BYTES, Linked
from onnxkiln.engine.plan import Op
from onnxkiln.exporting.edges import DTYPES
from onnxkiln.exporting.state import Size, State, find_states
from onnxkiln.exporting.weights import Relocated, WeightsFile, plan_instructions
from onnxkiln.targets.manifest import Interface


class Build(NamedTuple):
    cpu: Cpu
    image: Image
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
        states = find_states(self._interface)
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
            states=self._array("State", map(self._state, states)),
            state_count=len(states),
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
            dtype=DTYPES[spec.dtype.name],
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
            dtype=DTYPES["object" if are_strings else "int64"],
            rank=1,
            shape=self._integers([len(keys)]),
            data=f"(void *){data}",
        )
        return self._array("kiln_tensor", [tensor])

    def _strings(self, texts: Iterable[str]) -> str:
        return self._array("const char *", map(_string, texts))

    def _integers(self, numbers: Iterable[int]) -> str:
        return self._array("int64_t", (f"{n % 2**64}u" for n in numbers))

    def _state(self, state: State) -> str:
        sizes = self._array("Size", (_struct(**size._asdict()) for size in state.first_shape))
        return _struct(**state._asdict() | {"first_shape": sizes})

    def _in_place(self, entry: Mapping[str, Any]) -> str:
        names = [spec.name for spec in self._interface.inputs]
        registers = {x["name"]: n for n, x in enumerate(entry["inputs"], entry["first_register"])}
        dtypes = {cache["input"]: DTYPES[cache["dtype"]] for cache in entry["caches"]}
        name, axis = entry["growth"]
        in_place = _struct(
            start=entry["start"],
            registers=self._array("int32_t", (registers[name] for name in [*names, SIZES])),
            dtypes=self._array("int32_t", (dtypes.get(name, 0) for name in names)),
            growth=_struct(**Size(names.index(name), axis)._asdict()),
        )
        return self._array("InPlace", [in_place])

    def _build(self, build: Build, block_count: int) -> str:
        cpu, image, plan = build
        code, walker = self._code(image.kernels, cpu), self._code(image.walker, cpu)
        kernels = [
            _struct(target=register, offset=image.kernels.exports[name])
            for name, register in image.header["kernels"].items()
        ]
        defaults = (plan.defaults.get(spec.name, (0, [])) for spec in self._interface.inputs)
        strings = (image.header["objects"] or {}).get("strings") or [""]
        return _struct(
            cpu=_string(cpu.name),
            features=self._array("Feature", [*map(_feature, sorted(cpu.features)), "{0}"]),
            table=self._array("int32_t", plan.table.tolist()),
            registers=self._integers(plan.registers),
            register_count=len(plan.registers),
            code=code,
            kernels=self._array("Kernel", kernels),
            kernel_count=len(kernels),
            walk=f"{walker} + {image.walker.exports['walk']}",
            work=f"{walker} + {image.walker.exports['work']}",
            calls=self._array("HostCall", map(self._host_call, image.header["host_calls"])),
            call_count=len(image.header["host_calls"]),
            in_place=self._in_place(image.header["stream"]) if "stream" in image.header else "NULL",
            is_block_used=self._array(
                "uint8_t", (int(n in plan.blocks) for n in range(block_count))
            ),
            strings=self._strings(strings),
            string_count=len(strings),
            failures=self._array("Failure", _failures(build)),
            defaults=self._array(
                "Default",
                [_struct(offset=at, shape=self._integers(s)) for at, s in defaults],
            ),
        )

    def _code(self, linked: Linked, cpu: Cpu) -> str:
        """Put linked code among the library's own, with jumps in place of its stubs."""
        name = f"code_{len(self._definitions)}"
        imports = sorted(linked.imports, key=linked.imports.__getitem__)
        (self._folder / name).write_bytes(
            linked.code[: len(linked.code) - STUB_BYTES * len(imports)]
        )
        lines = [".text", ".p2align 12", f"{name}:", f'.incbin "{name}"']
        for function in imports:
            lines += [_jump(function, cpu), f".balign {STUB_BYTES}"]
        assembly = _string("\n".join(lines))
        self._definitions += [
            f"__asm__({assembly});",
            f'extern const char {name}[] __asm__("{name}") __attribute__((visibility("hidden")));',
        ]
        return name

    def _host_call(self, call: Mapping[str, Any]) -> str:
        if call["kind"] == "end":
            return "{0}"
        if call["kind"] == "outputs":
            places = {spec.name: place for place, spec in enumerate(self._interface.outputs)}
            outputs = [
                _struct(array=register, output=places[name], sizes=self._array("int32_t", sizes))
                for name, _, sizes, register in call["arrays"]
            ]
            results = self._array("Result", outputs)
            return _struct(function="make_outputs", results=results, result_count=len(outputs))
        seed = call["attributes"]["seed"]
        return _struct(
            function="random_key",
            results=self._array("Result", [_struct(array=call["results"][0][0])]),
            has_seed=int(seed is not None),
            seed=f"{np.float64(0 if seed is None else seed).view(np.uint64)}u",
        )


def _failures(build: Build) -> Iterator[str]:
    """A kernel's faults come in falling order, as the library's search expects."""
    ops = plan_instructions(build.plan.table, build.image)[:, 0]
    for number, note in build.image.notes.items():
        op = int(ops[int(number)])
        for fault in [0] if op == Op.GUARD else range(len(note.get("faults", ())), 0, -1):
            text = describe_failure(op, note, fault, _placeholder)
            yield _struct(instruction=number, fault=fault, text=_string(text))
    yield _struct(instruction=-1, text=_string(describe_failure(Op.ADD, {}, 0, _placeholder)))


def _feature(name: str) -> str:
    return _struct(name=_string(name), **(CPUID_BITS[name]._asdict() if name in CPUID_BITS else {}))


def _placeholder(register: int) -> str:
    return f"\udcff{register};"  # It is encoded as the byte 0xFF, which UTF-8 never uses.


def _jump(function: str, cpu: Cpu) -> str:
    prefix = "_" if cpu.triple.endswith("darwin") else ""
    return f"{'b' if cpu.is_arm else 'jmp'} {prefix}{function}"


def _struct(**fields: object) -> str:
    return "\n  {" + ", ".join(f".{name} = {value}" for name, value in fields.items()) + "}"


def _string(text: str) -> str:
    return _bytes(text.encode(errors="surrogateescape"))


def _bytes(data: bytes) -> str:
    plain = (chr(n) if 32 <= n < 127 and n not in b'"\\?' else f"\\{n:03o}" for n in data)
    return f'"{"".join(plain)}"'
