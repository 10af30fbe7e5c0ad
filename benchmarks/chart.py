"""Draws the README's chart: each runtime's speed on each row, with ONNX Runtime's as 1."""

import math
from xml.sax.saxutils import escape

from benchmarks.figures import ALL, Figure
from benchmarks.suite import ROWS

# Told apart with any colour vision. The chart has its own background, so it suits dark pages too.
COLOURS = {"onnxkiln": "#d55e00", "OpenVINO": "#56b4e9", "ORT": "#999999"}
NAMES = {"ORT": "ONNX Runtime"}

WIDTH, LEFT, RIGHT, TOP = 760, 190, 120, 64
BAR, GAP = 11, 12


def draw(figures: list[Figure]) -> str:
    """`figures` are those of the latency section."""
    times: dict[str, dict[str, float]] = {}
    for figure in figures:
        if figure.name in COLOURS:
            times.setdefault(figure.row, {})[figure.name] = figure.value
    speeds = {(title, n): row["ORT"] / t for title, row in times.items() for n, t in row.items()}
    # The table's own ratio, which is taken round by round, and so leaves out the machine's drift.
    speeds |= {(f.row, "onnxkiln"): f.value for f in figures if f.name == "speed over ORT"}
    left_out = {row.title for row in ROWS.values() if not row.in_mean}
    ticks = math.ceil(2 * max(speeds.values()))
    unit = (WIDTH - LEFT - RIGHT) / (ticks / 2)
    band = len(COLOURS) * BAR + GAP
    bottom = TOP + len(times) * band - GAP // 2

    parts = [_text(16, 26, "Speed relative to ONNX Runtime, 2 threads (longer is faster)", size=15)]
    for place, (name, colour) in enumerate(COLOURS.items()):
        x = LEFT + 120 * place
        parts += [_bar(x, 39, BAR, colour), _text(x + 16, 49, NAMES.get(name, name))]
    for tick in range(ticks + 1):
        x, shade = LEFT + unit * tick / 2, "#999" if tick == 2 else "#e6e6e6"
        parts.append(f'<path d="M{x:.1f} {TOP - 4}V{bottom}" stroke="{shade}"/>')
        parts.append(_text(x, bottom + 16, f"{tick / 2:g}×", anchor="middle"))
    for place, (title, row) in enumerate(times.items()):
        top = TOP + place * band
        parts.append(_text(LEFT - 10, top + 20, title + "*" * (title in left_out), anchor="end"))
        for line, (name, colour) in enumerate(COLOURS.items()):
            if name in row:
                y, speed = top + line * BAR, speeds[title, name]
                label = f"{row[name]:.0f} ms" if row[name] >= 100 else f"{row[name]:.3g} ms"
                label += f", {speed:.2f}×" if name == "onnxkiln" else ""
                parts.append(_bar(LEFT, y, unit * speed, colour))
                parts.append(_text(LEFT + unit * speed + 5, y + 9, label, size=10))
    means = [f"{f.name} {f.value:.2f}×" for f in figures if f.row.startswith(ALL)]
    parts.append(_text(16, bottom + 40, f"{ALL}, without the rows marked *: {', '.join(means)}"))
    frame = f'width="{WIDTH}" height="{bottom + 54}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif">'
    return "\n".join([opening, f'<rect {frame} rx="6" fill="#fff"/>', *parts, "</svg>\n"])


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{BAR - 1}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, *, size: int = 12, anchor: str = "start") -> str:
    place = f'x="{x:.1f}" y="{y}" text-anchor="{anchor}"'
    return f'<text {place} font-size="{size}" fill="#222">{escape(text)}</text>'
