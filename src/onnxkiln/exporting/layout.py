"""The records of the header and the runtime's words, for the hosts in C and JavaScript."""

import re

from onnxkiln.base.specs import LONGEST_AXIS
from onnxkiln.engine import abi, header, plan
from onnxkiln.engine.records import Record
from onnxkiln.engine.stream_layout import StreamError, StreamWord
from onnxkiln.exporting import weights

_ENUMS = (
    ("HOST", abi.Host),
    ("REQUEST", abi.RequestWord),
    ("STATUS", abi.Status),
    ("STREAM", StreamWord),
    ("STREAM", StreamError),
)


def runtime_constants() -> dict[str, int]:
    constants = {"LONGEST_AXIS": LONGEST_AXIS}
    for module in (abi, plan, weights):
        constants |= {name: n for name, n in vars(module).items() if _is_constant(name, n)}
    for prefix, members in _ENUMS:
        constants |= {f"{prefix}_{member.name}": member.value for member in members}
    constants["REQUEST_WORDS"] = len(abi.RequestWord)
    return constants


def record_kinds() -> dict[str, type[Record]]:
    return {
        name: kind
        for name, kind in vars(header).items()
        if isinstance(kind, type) and issubclass(kind, Record) and kind is not Record
    }


def layout_text() -> str:
    lines = [f"#define {name} {value}" for name, value in runtime_constants().items()]
    lines.append("typedef struct { uint32_t offset, count; } Reference;")
    for name, kind in record_kinds().items():
        fields = (
            f"{'int64_t' if each in (int, bool) else 'Reference'} {field};"
            for field, each in kind.kinds.items()
        )
        lines.append(f"typedef struct {{ {' '.join(fields)} }} {name};")
    return "\n".join(lines) + "\n"


def _is_constant(name: str, value: object) -> bool:
    return type(value) is int and bool(re.fullmatch(r"[A-Z][A-Z_]*", name))
