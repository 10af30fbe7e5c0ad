"""Typed records in a flat binary form, which Python, C, JavaScript and emitted code all read.

A record is one 8-byte word for each field, in the order of its annotations. An `int` or a `bool` is
the word itself. Anything else is a *reference*: a uint32 offset from the start of the root record,
and then a uint32 count.

    str, memoryview     `count` bytes, followed by a 0 byte. Text is UTF-8.
    tuple[X, ...]       `count` words, each holding an X
    dict[K, V]          `count` pairs of words
    a record            its words. The count is 0 for None, and else 1.

Python decodes a field when it is first read, so a start pays only for what it uses.
"""

import struct
import types
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform, get_args, get_origin

WORD = 8
COUNT_SHIFT = 32
OFFSET_MASK = (1 << COUNT_SHIFT) - 1


@dataclass_transform()
class Record:
    kinds: ClassVar[dict[str, Any]]  # The type of each field.

    def __init_subclass__(cls) -> None:
        cls.kinds = {name: _without_none(kind) for name, kind in cls.__annotations__.items()}
        for position, (name, kind) in enumerate(cls.kinds.items()):
            setattr(cls, name, _StoredField(name, kind, position))

    def __init__(self, *values: object, **named: object) -> None:
        vars(self).update(zip(self.kinds, values, strict=False), **named)

    @classmethod
    def read(cls, memory: memoryview, offset: int = 0) -> Self:
        """The record at `offset` of what `encode` wrote."""
        record = object.__new__(cls)
        vars(record)["_place"] = memory, offset
        return record


_R = TypeVar("_R", bound=Record)


def replaced(record: _R, **changes: object) -> _R:
    """A copy with some fields changed."""
    copy = object.__new__(type(record))
    vars(copy).update(vars(record), **changes)
    return copy


class _StoredField:
    def __init__(self, name: str, kind: Any, position: int) -> None:
        self._name, self._kind, self._offset = name, kind, position * WORD

    def __get__(self, record: Record, _: type) -> Any:
        if record is None:
            return self
        memory, start = vars(record)["_place"]
        (word,) = struct.unpack_from("<q", memory, start + self._offset)
        return vars(record).setdefault(self._name, _decode(memory, self._kind, word))


def _without_none(kind: Any) -> Any:
    return get_args(kind)[0] if isinstance(kind, types.UnionType) else kind


def _decode(memory: memoryview, kind: Any, word: int) -> Any:
    if kind is int or kind is bool:
        return kind(word)
    start, count = word & OFFSET_MASK, word >> COUNT_SHIFT
    if kind is str:
        return str(memory[start : start + count], "utf-8")
    if kind is memoryview:
        return memory[start : start + count]
    if not (container := get_origin(kind)):
        return kind.read(memory, start) if count else None
    first, second = get_args(kind)
    if container is dict:
        pairs = struct.iter_unpack("<qq", memory[start : start + 2 * count * WORD])
        return {_decode(memory, first, key): _decode(memory, second, x) for key, x in pairs}
    words = struct.unpack_from(f"<{count}q", memory, start)
    if first is int:
        return words
    if first is str:  # A vocabulary can have a hundred thousand, so this spares the calls.
        places = struct.iter_unpack("<II", memory[start : start + count * WORD])
        return tuple([memory[at : at + length].tobytes().decode() for at, length in places])
    item = _without_none(first)
    return tuple([_decode(memory, item, each) for each in words])


def encode(root: Record) -> bytes:
    """The record and all that it refers to. It must be read from a multiple of 8 bytes."""
    data, texts = bytearray(), dict[str, int]()

    def add(content: bytes | memoryview, count: int) -> int:
        reference = count << COUNT_SHIFT | len(data)
        data.extend(content)
        data.extend(bytes(-len(data) % WORD))
        return reference

    def add_words(values: list[Any], count: int) -> int:
        reference = add(bytes(len(values) * WORD), count)
        words = [word_for(value) for value in values]
        struct.pack_into(f"<{len(words)}q", data, reference & OFFSET_MASK, *words)
        return reference

    def word_for(value: Any) -> int:
        if isinstance(value, int):
            return value
        if isinstance(value, str):
            if value not in texts:
                texts[value] = add((text := value.encode()) + b"\0", len(text))
            return texts[value]
        if isinstance(value, Record):
            return add_words([getattr(value, name) for name in value.kinds], 1)
        if isinstance(value, memoryview):
            return add(value.tobytes() + b"\0", value.nbytes)
        if isinstance(value, dict):
            return add_words([each for pair in value.items() for each in pair], len(value))
        return 0 if value is None else add_words([*value], len(value))

    word_for(root)
    return bytes(data)
