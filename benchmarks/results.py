"""Keeps the latest figures of every row in one JSON file, and writes them out as Markdown."""

import dataclasses
import datetime
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.figures import Figure
from benchmarks.sections import SECTIONS
from onnxkiln.base.cpu import host_cpu, usable_cores

PACKAGES = ("onnxkiln", "onnxruntime", "openvino", "llvmlite", "numpy")
MARK = "<!-- `make bench` writes the rest of this page. -->\n\n"


class Results:
    """Section -> row -> the figures, or why there are none, and where they were taken."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._file = folder, folder / "results.json"
        self._rows: dict[str, dict[str, Any]] = {}
        if self._file.exists():
            self._rows = json.loads(self._file.read_text("utf-8"))

    def record(
        self, section: str, row: str, figures: list[Figure], failure: str | None = None
    ) -> None:
        """Replace one row. A failure replaces it too, so that no stale figure stands for it."""
        self._rows.setdefault(section, {})[row] = {
            "figures": [dataclasses.asdict(figure) for figure in figures],
            "failure": failure,
            "machine": _machine(),
            "commit": _commit(),
            "date": datetime.date.today().isoformat(),
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        self._file.write_text(json.dumps(self._rows, indent=1, ensure_ascii=False) + "\n", "utf-8")

    def figures(self, section: str) -> list[Figure]:
        found = [Figure(**each) for row in self._of(section).values() for each in row["figures"]]
        return found + SECTIONS[section].summarize(found) if found else []

    def section_markdown(self, section: str) -> str:
        failures = [
            f"- {key or section} failed: {row['failure']}"
            for key, row in self._of(section).items()
            if row["failure"]
        ]
        parts = [f"## {SECTIONS[section].title}", *tables(self.figures(section)), *failures]
        return "\n\n".join(parts) + "\n"

    def markdown(self) -> str:
        rows = [row for section in SECTIONS for row in self._of(section).values()]
        machines = "; ".join(dict.fromkeys(row["machine"] for row in rows))
        head = (
            f"## The machine\n\n{machines}.\n\nFigures are medians, with the lowest and highest"
            " repeat in brackets. Errors are shares of the largest value that unoptimized ONNX"
            " Runtime gives.\n"
        )
        return "\n".join([head, *(self.section_markdown(s) for s in SECTIONS if self._of(s))])

    def write_into(self, page: Path) -> None:
        """Replace the page's tables, and keep the prose above them."""
        prose = page.read_text("utf-8").partition(MARK)[0] if page.exists() else ""
        page.write_text(prose + MARK + self.markdown(), "utf-8")

    def _of(self, section: str) -> dict[str, Any]:
        stored = self._rows.get(section, {})
        return {key: stored[key] for key in SECTIONS[section].rows if key in stored}


def tables(figures: list[Figure]) -> list[str]:
    """A table of the figures, and a line for each goal."""
    if not figures:
        return []
    cells = {(figure.row, figure.name): figure for figure in figures}
    rows = dict.fromkeys(figure.row for figure in figures)
    columns = dict.fromkeys(figure.name for figure in figures)
    lines = [["", *columns], ["---", *["---:"] * len(columns)]]
    lines += [[row, *(_cell(cells.get((row, name))) for name in columns)] for row in rows]
    goals: dict[tuple[str, str], list[str]] = {}
    for figure in figures:
        if figure.goal:
            goals.setdefault((figure.name, figure.goal), []).append(figure.row)
    notes = [
        f"- Goal for {name}: {goal}" + (f" ({'; '.join(held)})" if len(held) <= 4 else "")
        for (name, goal), held in goals.items()
    ]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return [table, "\n".join(notes)] if notes else [table]


def _cell(figure: Figure | None) -> str:
    if figure is None:
        return ""
    text = _number(figure.value) + ("" if figure.unit in ("×", "%") else " ") + figure.unit
    low, high = figure.spread or (0, 0)
    dash = " to " if low < 0 else "–"
    return text.strip() + (f" ({_number(low)}{dash}{_number(high)})" if low != high else "")


def _number(value: float) -> str:
    if abs(value) >= 100 or isinstance(value, int):
        return f"{value:,.0f}"
    return (
        f"{value:.1e}" if 0 < abs(value) < 0.01 else f"{value:#.3g}".rstrip(".") if value else "0"
    )


def _machine() -> str:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in PACKAGES if name in installed)
    system = f"{platform.system()}, Python {platform.python_version()}"
    return f"{usable_cores()} cores of {host_cpu().name} ({system}, {versions})"


def _commit() -> str:
    command = ["git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""
