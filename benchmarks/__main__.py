"""Runs sections of the benchmark, and merges their figures into the stored results."""

import argparse
import fnmatch
import multiprocessing
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import chart
from benchmarks.results import Results
from benchmarks.sections import SECTIONS, WHOLE

ROOT = Path(__file__).parent.parent
KEPT = ROOT / "benchmarks/results"  # These results are the manual's.


def main() -> int:
    arguments = _parse()
    folder = arguments.results or (ROOT / "build/bench" if arguments.quick else KEPT)
    failed = False
    for section in arguments.sections or SECTIONS:
        rows = [row for row in SECTIONS[section].rows if _is_chosen(row, section, arguments)]
        for row in [] if arguments.report else rows:
            failed |= not _measure(section, row, arguments.quick, folder)
        if rows:
            print(Results(folder).section_markdown(section), flush=True)
    _publish(Results(folder))
    return int(failed)


def _parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:10} {' '.join(each.rows)}" for name, each in SECTIONS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"sections and their rows:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="by default, all")
    parser.add_argument("--rows", nargs="+", metavar="ROW", help="keys or patterns: vit 'minilm*'")
    parser.add_argument("--quick", action="store_true", help="a trial run, kept in build/bench")
    parser.add_argument("--report", action="store_true", help="show and redraw what is recorded")
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="where results are kept")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"no section is called {unknown[0]}")
    known = [row for name in arguments.sections or SECTIONS for row in SECTIONS[name].rows]
    if unknown := [rows for rows in arguments.rows or () if not fnmatch.filter(known, rows)]:
        parser.error(f"no row of these sections matches {unknown[0]}")
    return arguments


def _is_chosen(row: str, section: str, arguments: argparse.Namespace) -> bool:
    if row == WHOLE and section in arguments.sections:
        return True
    return any(fnmatch.fnmatch(row, pattern) for pattern in arguments.rows or ["*"])


def _measure(section: str, row: str, quick: bool, folder: Path) -> bool:
    """Each row gets a fresh process, free of the threads and memory of the one before."""
    start = time.monotonic()
    figures, failure = [], None
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            figures = process.submit(SECTIONS[section].measure, row, quick).result()
        except Exception as error:  # One row must not cost the others their figures.
            traceback.print_exception(error.__cause__ or error)
            failure = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    Results(folder).record(section, row, figures, failure)
    print(f"{section} {row}".strip() + f": {time.monotonic() - start:.0f} s", file=sys.stderr)
    return failure is None


def _publish(results: Results) -> None:
    results.folder.mkdir(parents=True, exist_ok=True)
    if results.folder == KEPT:
        page = ROOT / "docs/performance.md"
        page.write_text(results.filled(page.read_text("utf-8")), "utf-8")
    else:
        page = results.folder / "results.md"
        page.write_text(results.markdown(), "utf-8")
    if figures := results.figures("latency"):
        (results.folder / "speed.svg").write_text(chart.draw(figures), "utf-8")
    print(f"The results are in {page}", file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main())
