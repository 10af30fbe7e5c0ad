"""The table that `exec` prints at the end: each model, what ran it, its runs and their time.

Each row is a small file in one folder. Every process of the program maps the counters at its start
and adds to them, so a process that is killed loses nothing. `c/table.c` writes the same files, and
runs this module as a script, which is why it imports nothing of onnxkiln.
"""

# Importing pathlib would slow a short program.
# ruff: noqa: PTH106, PTH108, PTH117, PTH118, PTH123

import mmap
import os
import struct
import sys
import time

_COUNTERS = struct.Struct("4q")
CREATED, SESSIONS, RUNS, NANOSECONDS = range(4)
_LONGEST_REMARK = 200


def open_row(folder: str, model: str, target: str, remark: str) -> memoryview:
    """The row's counters. If the folder has gone, they are counted nowhere."""
    import xxhash

    text = "\0".join((model, target, remark)).encode(errors="surrogateescape")
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
    try:
        with os.fdopen(
            os.open(f"{folder}/{xxhash.xxh64_hexdigest(text)}", flags, 0o600), "r+b"
        ) as file:
            file.seek(_COUNTERS.size)
            file.write(text)
            file.flush()
            row = memoryview(mmap.mmap(file.fileno(), _COUNTERS.size)).cast("q")
    except OSError:
        row = memoryview(bytearray(_COUNTERS.size)).cast("q")
    row[CREATED] = row[CREATED] or time.monotonic_ns()
    return row


def print_table(folder: str) -> None:
    """Print the table to standard error, and remove its folder."""
    rows = []
    try:
        for found in list(os.scandir(folder)):
            with open(found, "rb") as file:
                data = file.read()
            os.unlink(found)
            texts = data[_COUNTERS.size :].decode(errors="replace").split("\0")
            if len(texts) == 3:  # Otherwise a process is still writing it.
                rows.append((_COUNTERS.unpack_from(data), texts))
        print(_table(sorted(rows)), file=sys.stderr)
        os.rmdir(folder)
    except (OSError, ValueError):  # The program may have closed its standard error.
        return


def _table(rows: list[tuple[tuple[int, ...], list[str]]]) -> str:
    if not rows:
        return "onnxkiln: the program made no ONNX Runtime session."
    why = "Why it fell back" if any(texts[2] for _, texts in rows) else ""
    cells = [("Model", "Target", "Runs", "Time", why)]
    for counters, (model, target, remark) in rows:
        parts = model.replace(os.sep, "/").split("/")
        name = os.sep.join(parts[-2:]) if os.path.isabs(model) else model
        name += f" ({counters[SESSIONS]} sessions)" if counters[SESSIONS] > 1 else ""
        remark = " ".join(remark.split())
        remark = remark if len(remark) <= _LONGEST_REMARK else f"{remark[:_LONGEST_REMARK]}..."
        cells.append(
            (name, target, f"{counters[RUNS]:,}", _duration(counters[NANOSECONDS]), remark)
        )
    a, b, c, d = (max(len(row[column]) for row in cells) for column in range(4))
    lines = (
        "  {:{a}}  {:{b}}  {:>{c}}  {:>{d}}  {}".format(*row, a=a, b=b, c=c, d=d) for row in cells
    )
    return "\n".join(["onnxkiln:", *map(str.rstrip, lines)])


def _duration(nanoseconds: int) -> str:
    return f"{nanoseconds / 1e6:.1f} ms" if nanoseconds < 1e9 else f"{nanoseconds / 1e9:,.1f} s"


if __name__ == "__main__":
    print_table(sys.argv[1])
