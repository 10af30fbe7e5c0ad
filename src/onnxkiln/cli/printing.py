"""How commands print: results to standard output, progress to standard error."""

import dataclasses
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from onnxkiln.base.formats import Precision
from onnxkiln.base.report import Check, Report, Rewrite

_MOST_UNSEEN = 8  # In a line of text. JSON names them all.


def print_json(value: object) -> None:
    """Print strict JSON. Dataclasses become objects, and NaN and infinity become strings."""
    print(json.dumps(plain(value), indent=2))


def plain(value: object) -> object:
    """`value` in JSON's own types."""
    if dataclasses.is_dataclass(value):
        return {each.name: plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return plain(value._asdict())
    match value:
        case np.ndarray() | np.generic():
            return plain(value.tolist())
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case None | int() | float() | str():
            return value
        case Mapping():
            return {str(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case set() | frozenset():
            return [plain(item) for item in sorted(value)]
    return str(value)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Nothing is wrapped or cut, so that names can be copied and grepped.

    A heading that starts with ">" aligns its column to the right. No header prints no first line.
    """
    lines = [[str(cell) for cell in row] for row in rows]
    if header:
        lines.insert(0, [heading.lstrip(">") for heading in header])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    right = [heading.startswith(">") for heading in header] or [False] * len(widths)
    for line in lines:
        cells = (
            cell.rjust(width) if to_right else cell.ljust(width)
            for cell, width, to_right in zip(line, widths, right, strict=True)
        )
        print("  ".join(cells).rstrip())


def _describe_formats(report: Report) -> str:
    counts = Counter(report.formats.values()).most_common()
    return ", ".join(f"{count} in {format_}" for format_, count in counts)


def print_report(report: Report) -> None:
    """Print the target, the rewrites made and declined, and how the check went."""
    sections = {
        "target": [f"{report.target}, {report.precision}"],
        "fallback": [report.fallback] if report.fallback else [],
        "on ort": [f"{step.reason} ({', '.join(step.nodes)})" for step in report.delegated],
        "rewrites": describe_rewrites(report.rewrites),
        "declined": describe_rewrites(report.declined),
        "formats": [_describe_formats(report)]
        if report.precision is not Precision.F32 and report.formats
        else [],
        "in float32": [f"{len(report.kept_in_float32)} nodes"] if report.kept_in_float32 else [],
        "check": [describe_check(report.check)],
    }
    print_sections(sections)


def print_sections(sections: Mapping[str, Sequence[str]]) -> None:
    """Print each section's lines beside its label, and leave out sections that have none."""
    rows = (
        (label if number == 0 else "", line)
        for label, lines in sections.items()
        for number, line in enumerate(lines)
    )
    print_table((), rows)


def describe_rewrites(rewrites: Iterable[Rewrite]) -> list[str]:
    """One line for each kind of rewrite and reason, the most frequent first."""
    kinds = Counter(": ".join(filter(None, (each.name, each.reason))) for each in rewrites)
    return [f"{count} × {kind}" for kind, count in kinds.most_common()]


def describe_check(check: Check) -> str:
    """The check in one line."""
    parts = [check.reason] if check.reason else []
    if check.error is not None and check.tolerance is not None:
        parts.append(f"error {check.error:.2g} of the largest value, {check.tolerance:.2g} allowed")
    if check.unseen:
        more = len(check.unseen) - _MOST_UNSEEN
        names = ", ".join(check.unseen[:_MOST_UNSEEN])
        parts.append(f"unseen: {names} and {more} more" if more > 0 else f"unseen: {names}")
    return f"{check.status}: {'; '.join(parts)}" if parts else check.status


def describe_shape(shape: Sequence[int | str | None] | None) -> str:
    """A shape as `batch×3×?`."""
    if shape is None:
        return "any shape"
    return "×".join("?" if size is None else str(size) for size in shape) or "scalar"


def describe_entries(count: int) -> str:
    return f"{count} {'entry' if count == 1 else 'entries'}"


def describe_bytes(count: float) -> str:
    """A size as `86.2 MiB`."""
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count:.0f} B"


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Give a `progress=` callback. It draws a bar on a terminal, and writes one line elsewhere.

    Work that is done at once, such as a load from a warm cache, shows nothing.
    """
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(label, total=1.0)
    shown = False

    def update(fraction: float) -> None:
        nonlocal shown
        if not shown and fraction < 1:
            shown = True
            if console.is_terminal:
                bar.start()
            else:
                print(f"{label}...", file=sys.stderr)
        bar.update(task, completed=fraction)

    try:
        yield update
    finally:
        if shown and console.is_terminal:
            bar.stop()
