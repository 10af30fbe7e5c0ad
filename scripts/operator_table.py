"""Rewrites the generated part of docs/operators.md from the compiler's table of operators."""

import inspect
from collections.abc import Iterator
from pathlib import Path

import onnx.defs

from onnxkiln.compiler.lowering import functions, operators  # noqa: F401
from onnxkiln.compiler.lowering.registry import LOWERINGS, Lowering
from onnxkiln.graph.operators.record import RECORDS
from onnxkiln.graph.operators.schemas import NEWEST_STUDIED, schema

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"
_MARK = "<!-- `python scripts/operator_table.py` writes the rest of this page. -->"
_OLDEST_OPSET = 7


def _attributes(domain: str, op_type: str, versions: list[Lowering]) -> str:
    names = {
        name
        for version in versions
        for name, parameter in version.signature.parameters.items()
        if parameter.kind == inspect.Parameter.KEYWORD_ONLY
    }
    names.update(RECORDS[domain, op_type].former_attributes)
    return ", ".join(sorted(names - {"opset", "outputs", "types", "node"}))


def _first_opset(name: str, versions: list[Lowering]) -> int:
    lowered = max(versions[-1].since, _OLDEST_OPSET)
    return next(opset for opset in range(lowered, NEWEST_STUDIED + 1) if schema(name, opset))


def _lines() -> Iterator[str]:
    known = {each.name for each in onnx.defs.get_all_schemas() if not each.domain}
    standard = sorted(name for name in known if schema(name, NEWEST_STUDIED))
    yield "## Standard operators\n\n| Operator | From opset | Attributes |\n|---|---|---|"
    for name in standard:
        if versions := LOWERINGS.get(("", name)):
            yield f"| {name} | {_first_opset(name, versions)} | {_attributes('', name, versions)} |"

    rest = [name for name in standard if ("", name) not in LOWERINGS]
    expanded = [name for name in rest if functions.has_body("", name, NEWEST_STUDIED)]
    yield f"\nCompiled from their function bodies in the standard: {', '.join(expanded)}."
    yield f"\nNot supported: {', '.join(name for name in rest if name not in expanded)}."

    yield "\n## Other operators\n\n| Domain | Operator | Attributes |\n|---|---|---|"
    for (domain, name), versions in sorted(LOWERINGS.items()):
        if domain or name not in standard:
            yield f"| {domain or '(default)'} | {name} | {_attributes(domain, name, versions)} |"


def page() -> str:
    written, _, _ = PAGE.read_text(encoding="utf-8").partition(_MARK)
    return written + "\n".join([_MARK, "", *_lines(), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
