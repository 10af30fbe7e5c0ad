"""What an image holds in place of linked code, for WebAssembly: the objects, still unlinked.

A module imports its memory and its host's functions, so `exporting/web/` links it.
"""

import struct
from collections.abc import Iterable, Iterator

from onnxkiln.engine.header import Linked

_LENGTH = struct.Struct("<I")


def bundle(objects: Iterable[bytes], functions: Iterable[str]) -> Linked:
    """The functions are numbered. `kernel_address` turns a kernel's number into its address."""
    code = b"".join(_LENGTH.pack(len(each)) + each for each in objects)
    return Linked(memoryview(code), {name: number for number, name in enumerate(functions)}, {})


def objects_in(linked: Linked) -> Iterator[memoryview]:
    rest = linked.code
    while rest:
        end = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
        yield rest[_LENGTH.size : end]
        rest = rest[end:]
