"""Keeps the latest figures of every row in one JSON file, and writes them out as Markdown."""

import dataclasses
import datetime
import fnmatch
import importlib.metadata
import json
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import llvmlite.binding

from benchmarks.figures import Figure
from benchmarks.sections import SECTIONS
from onnxkiln.base.cpu import usable_cores

PACKAGES = ("onnxkiln", "onnxruntime", "openvino", "llvmlite", "numpy")
# Where a page wants the table of a section.
SLOT = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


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
        """Every figure of a section, with its spread and its goal."""
        figures = self.figures(section)
        parts = [f"## {SECTIONS[section].title}", _table(figures, spread=True), _goals(figures)]
        parts += [*self._failures(section), f"Measured on {'; '.join(self._machines(section))}."]
        return "\n\n".join(filter(None, parts)) + "\n"

    def markdown(self) -> str:
        return "\n".join(self.section_markdown(each) for each in SECTIONS if self._of(each))

    def filled(self, page: str) -> str:
        """The text of a page, with the current table in each of its slots."""
        return SLOT.sub(lambda slot: f"{slot[1]}{self._brief(slot[2])}\n{slot[3]}", page)

    def _brief(self, name: str) -> str:
        section = SECTIONS[name]
        shown = [
            figure
            for figure in self.figures(name)
            if figure.name in (section.shown_columns or [figure.name])
            and any(fnmatch.fnmatch(figure.row, pattern) for pattern in section.shown_rows)
        ]
        cpus = dict.fromkeys(machine.partition(" (")[0] for machine in self._machines(name))
        note = f"Measured on {' and '.join(cpus)}, by `make bench ARGS={name}`."
        return "\n\n".join(filter(None, [_table(shown, spread=False), *self._failures(name), note]))

    def _machines(self, section: str) -> list[str]:
        return list(dict.fromkeys(row["machine"] for row in self._of(section).values()))

    def _failures(self, section: str) -> list[str]:
        return [
            f"- {key or section} failed: {row['failure']}"
            for key, row in self._of(section).items()
            if row["failure"]
        ]

    def _of(self, section: str) -> dict[str, Any]:
        stored = self._rows.get(section, {})
        return {key: stored[key] for key in SECTIONS[section].rows if key in stored}


def _table(figures: list[Figure], *, spread: bool) -> str:
    cells = {(figure.row, figure.name): _cell(figure, spread=spread) for figure in figures}
    rows = dict.fromkeys(figure.row for figure in figures)
    columns = dict.fromkeys(figure.name for figure in figures)
    lines = [["", *columns], ["---", *["---:"] * len(columns)]]
    lines += [[row, *(cells.get((row, name), "") for name in columns)] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) if figures else ""


def _goals(figures: list[Figure]) -> str:
    goals: dict[tuple[str, str], list[str]] = {}
    for figure in figures:
        if figure.goal:
            goals.setdefault((figure.name, figure.goal), []).append(figure.row)
    return "\n".join(
        f'- Goal in column "{name}": {goal}' + (f" ({'; '.join(rows)})" if len(rows) <= 4 else "")
        for (name, goal), rows in goals.items()
    )


def _cell(figure: Figure, *, spread: bool) -> str:
    text = _number(figure.value) + ("" if figure.unit in ("×", "%") else " ") + figure.unit
    low, high = (spread and figure.spread) or (0, 0)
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
    cpu = llvmlite.binding.get_host_cpu_name().replace("znver", "AMD Zen ")
    return f"{usable_cores()} cores of {cpu} ({system}, {versions})"


def _commit() -> str:
    command = ["git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""
