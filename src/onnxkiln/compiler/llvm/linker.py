"""Links LLVM's ELF objects into one piece of code that runs at any address.

Linking while preparing means that a start needs no LLVM, whose import alone takes longer than all
the rest of a warm start. Kernels have no writable data, so few kinds of relocation occur.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from onnxkiln.base.cpu import Cpu
from onnxkiln.engine.memory import STUB_BYTES, Linked

_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_LOADED = 0x2
_GLOBAL = 1

# A jump through the 8 bytes that follow, where the loader puts a C function's address.
_X86_STUB = bytes.fromhex("ff25 02000000 cccc")  # jmp [rip + 2]
_ARM_STUB = struct.pack("<II", 0x58000050, 0xD61F0200)  # ldr x16, .+8; br x16

_RELATIVE_32 = {2, 4, 261}  # x86's PC32 and PLT32, Arm's PREL32
_ARM_BRANCHES = {282, 283}
_ARM_PAGE = 275
# The offset within a page, by the log of the size of the access.
_ARM_IN_PAGE = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}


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
    code = bytearray()
    placed = [_Object(data, code) for data in objects]
    exports = {name: place for unit in placed for name, place in unit.exports.items()}
    places, imports = dict(exports), {}
    for unit in placed:
        for kind, place, target, addend in unit.relocations():
            if isinstance(target, str) and target not in places:
                code += bytes(-len(code) % STUB_BYTES)
                places[target], imports[target] = len(code), len(code) + 8
                code += (_ARM_STUB if cpu.is_arm else _X86_STUB) + bytes(8)
            address = addend + (places[target] if isinstance(target, str) else target)
            (word,) = struct.unpack_from("<I", code, place)
            struct.pack_into("<I", code, place, _relocated(kind, word, place, address))
    return Linked(bytes(code), exports, imports)


def _relocated(kind: int, word: int, place: int, target: int) -> int:
    if kind in _RELATIVE_32:
        return (target - place) & 0xFFFFFFFF
    if kind in _ARM_BRANCHES:
        return word | ((target - place) >> 2 & 0x3FFFFFF)
    if kind == _ARM_PAGE:
        pages = (target >> 12) - (place >> 12)
        return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    if kind in _ARM_IN_PAGE:
        return word | (target & 0xFFF) >> _ARM_IN_PAGE[kind] << 10
    raise NotImplementedError(f"LLVM wrote a relocation of kind {kind}")
