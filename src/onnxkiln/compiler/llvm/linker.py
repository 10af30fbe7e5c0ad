"""Links LLVM's ELF objects into one piece of code that runs at any address.

Linking while preparing means that a start needs no LLVM, whose import alone takes longer than all
the rest of a warm start. Kernels have no writable data, so few kinds of relocation occur. The code
is ELF on every system, since only this linker reads it.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxkiln.base.cpu import Cpu
from onnxkiln.compiler.llvm.isa import isa_for
from onnxkiln.engine.header import Linked
from onnxkiln.engine.memory import STUB_BYTES

_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_LOADED = 0x2
_GLOBAL = 1


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Object:
    """An object file whose code and constants have been appended to `code`."""

    def __init__(self, data: bytes, code: bytearray) -> None:
        self._data = data
        table, count = struct.unpack_from("<Q12xH", data, 40)[0], data[60] | data[61] << 8
        self._sections = [
            _Section(*struct.unpack_from("<IIQQQQIIQQ", data, table + 64 * number))
            for number in range(count)
        ]
        self._starts: dict[int, int] = {}
        for number, section in enumerate(self._sections):
            if section.flags & _LOADED:
                code += bytes(-len(code) % max(section.alignment, 64))
                self._starts[number] = len(code)
                code += self._contents(section)

        (symbols,) = (section for section in self._sections if section.kind == _SYMBOL_TABLE)
        names = self._contents(self._sections[symbols.link])
        self.exports: dict[str, int] = {}
        self._targets: list[int | str] = []  # A place in the code, or the name of one elsewhere.
        for at, info, _, home, offset, _ in struct.iter_unpack("<IBBHQQ", self._contents(symbols)):
            name = names[at : names.index(0, at)].decode()
            self._targets.append(self._starts[home] + offset if home in self._starts else name)
            if home in self._starts and info >> 4 == _GLOBAL:
                self.exports[name] = self._starts[home] + offset

    def _contents(self, section: _Section) -> bytes:
        return self._data[section.offset : section.offset + section.size]

    def relocations(self) -> Iterator[tuple[int, int, int | str, int]]:
        """The kind, the place, the target and the addend of each."""
        for section in self._sections:
            if section.kind == _RELOCATIONS and section.info in self._starts:
                for at, kind, symbol, addend in struct.iter_unpack(
                    "<QIIq", self._contents(section)
                ):
                    yield kind, self._starts[section.info] + at, self._targets[symbol], addend


def link(objects: Iterable[bytes], cpu: Cpu) -> Linked:
    isa, code = isa_for(cpu), bytearray()
    placed = [_Object(data, code) for data in objects]
    exports = {name: place for unit in placed for name, place in unit.exports.items()}
    places, imports = dict(exports), {}
    for unit in placed:
        for kind, place, target, addend in unit.relocations():
            if isinstance(target, str) and target not in places:
                code += bytes(-len(code) % STUB_BYTES)
                places[target], imports[target] = len(code), len(code) + 8
                code += isa.stub + bytes(8)  # The loader writes the C function's address here.
            address = addend + (places[target] if isinstance(target, str) else target)
            (word,) = struct.unpack_from("<I", code, place)
            struct.pack_into("<I", code, place, isa.relocated(kind, word, place, address))
    return Linked(memoryview(bytes(code)), exports, imports)
