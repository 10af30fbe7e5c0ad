"""One measured number, as every section of the benchmark reports it."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

ALL = "Geometric mean"  # The title of the mean over all rows that count.


@dataclass(frozen=True)
class Figure:
    """A cell of a section's table: `name` is its column. `goal` is the project's aim, in words."""

    row: str
    name: str
    value: float
    unit: str = ""
    spread: tuple[float, float] | None = None  # The lowest and highest of the repeats.
    goal: str = ""

    @classmethod
    def of(
        cls, row: str, name: str, values: Iterable[float], unit: str = "", goal: str = ""
    ) -> "Figure":
        """The median of repeated measurements, with their spread."""
        ordered = sorted(values)
        return cls(row, name, statistics.median(ordered), unit, (ordered[0], ordered[-1]), goal)


def geometric_mean(
    label: str, figures: Iterable[Figure], rows: set[str], name: str, goal: str
) -> list[Figure]:
    """The mean of one column over those of `rows` that were measured. Its title says how many."""
    chosen = [figure for figure in figures if figure.row in rows and figure.name == name]
    if not chosen:
        return []
    value, low, high = (
        statistics.geometric_mean(column)
        for column in zip(*((f.value, *(f.spread or (f.value,) * 2)) for f in chosen), strict=True)
    )
    count = len(rows) if len(chosen) == len(rows) else f"{len(chosen)} of {len(rows)}"
    title = f"{label} of {count} rows"
    return [Figure(title, name, value, chosen[0].unit, (low, high), goal)]
