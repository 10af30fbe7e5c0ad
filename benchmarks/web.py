"""Web exports beside onnxruntime-web's CPU back end, in Chromium. It needs `.ci/web-setup`.

Each contender has a page of its own, and they take turns in short rounds.
"""

import collections
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import onnxkiln
from benchmarks import contest
from benchmarks.decoders import export_folder
from benchmarks.figures import ALL, Figure, geometric_mean
from benchmarks.suite import FOLDER, ROWS, Inputs, decoder_start, model_path, sentences
from tests.support.browsers import Site, chromium, serving

PEER, RELAXED, PLAIN = "onnxruntime-web", "onnxkiln", "no relaxed SIMD"
OVER_PEER, PLAIN_OVER_PEER = "speed over it", "with no relaxed SIMD"
THREADS = (1, 2)

_DIST = "/node_modules/onnxruntime-web/dist"
_WARMING_SECONDS = 1.0  # The browser optimizes the code only once it has run.
_ROUND_SECONDS = 0.25  # Or one run, if that takes longer.
# Where a run takes seconds, no further round starts after this many rounds and this much time.
_FEWEST_ROUNDS, _ENOUGH_SECONDS = 3, 10.0
_CLOSING_SECONDS = 0.3  # For the browser to free the last page's memory, and to start the next.
_SPINNING_SECONDS = 0.1  # For the last contender's threads to go to sleep.


class Race:
    """A browser that has the files of one model, for both runtimes."""

    def __init__(self, site: Site, browser: Any, source: Path) -> None:
        self._site, self._context = site, browser.new_context()
        data = [f"/source/{file.name}" for file in source.parent.glob(f"{source.name}?data")]
        wasm, module = f"{_DIST}/ort-wasm-simd-threaded.wasm", f"{_DIST}/ort.wasm.bundle.min.mjs"
        self.options: dict[str, dict[str, Any]] = {
            RELAXED: {"module": "/export/model.mjs", "simd": "relaxed"},
            PLAIN: {"module": "/export/model.mjs", "simd": "fixed"},
            PEER: {"module": module, "wasm": wasm, "model": f"/source/{source.name}", "data": data},
        }

    def served(self, inputs: Inputs) -> list[dict[str, Any]]:
        self._site.files |= {f"/inputs/{name}": x.tobytes() for name, x in inputs.items()}
        return [
            {"name": name, "type": x.dtype.name, "dims": x.shape, "url": f"/inputs/{name}"}
            for name, x in inputs.items()
        ]

    def new_page(self) -> Any:
        page = self._context.new_page()
        page.goto(f"{self._site.address}/blank.html")
        return page

    @contextmanager
    def opened(self, threads: int, inputs: Inputs) -> Iterator[dict[str, Any]]:
        pages = {name: self.new_page() for name in self.options}
        for name, page in pages.items():
            call(page, "open", self.options[name] | {"threads": threads})
            call(page, "setInputs", self.served(inputs))
        yield pages
        for page in pages.values():
            page.close()


def call(page: Any, function: str, argument: object = None) -> Any:
    script = f"async (x) => (await import('/benchmarks/web.js')).{function}(x)"
    return page.evaluate(script, argument)


def exported(name: str, source: Path) -> Path:
    """The export's folder. Rows share it, until the model or a file of the package changes."""
    folder = FOLDER / ".web" / name
    files = [source, *sorted(Path(onnxkiln.__file__).parent.rglob("*.*"))]
    state = "\n".join(f"{x} {x.stat().st_mtime_ns}" for x in files if x.suffix != ".pyc")
    record = folder / "made-from.txt"
    if not record.exists() or record.read_text("utf-8") != state:
        onnxkiln.export(source, folder, "model", "web", **contest.options_for(name))
        record.write_text(state, "utf-8")
    return folder


@contextmanager
def racing(name: str, source: Path) -> Iterator[Race]:
    folders = {
        "/export/": exported(name, source),
        "/source/": source.parent,
        "/benchmarks/": Path(__file__).parent,
    }
    with serving(folders, isolated=True) as site, chromium() as browser:
        yield Race(site, browser, source)


def _alternated(pages: Mapping[str, Any], function: str, quick: bool) -> contest.Times:
    for page in pages.values():
        call(page, function, _WARMING_SECONDS)
    times, start = collections.defaultdict(list), time.monotonic()
    for done in range(contest.rounds(quick)):
        if done >= _FEWEST_ROUNDS and time.monotonic() - start > _ENOUGH_SECONDS:
            break
        for name, page in pages.items():
            time.sleep(_SPINNING_SECONDS)
            times[name].append(call(page, function, _ROUND_SECONDS))
    return times


def _title(title: str, threads: int) -> str:
    return f"{title}, {threads} thread{'s' * (threads > 1)}"


def _figures(row: str, times: contest.Times, goal: str, plain_goal: str = "") -> list[Figure]:
    return [
        *contest.milliseconds(row, times),
        contest.ratio(row, OVER_PEER, times[PEER], times[RELAXED], goal),
        contest.ratio(row, PLAIN_OVER_PEER, times[PEER], times[PLAIN], plain_goal),
    ]


def measure(key: str, quick: bool) -> list[Figure]:
    if key == "start":
        return _measure_start(quick)
    if key == "decoding":
        return _measure_decoding(quick)
    row, figures = ROWS[key], []
    with racing(row.model, model_path(row.model)) as race:
        for threads in THREADS:
            with race.opened(threads, row.inputs()) as pages:
                times = _alternated(pages, "timeRuns", quick)
                ours, theirs = (np.array(call(pages[name], "sample")) for name in (RELAXED, PEER))
            title = _title(row.title, threads)
            figures += _figures(title, times, "at least 1.6" if row.original else "at least 1.4")
            distance = np.abs(ours - theirs).max() / np.abs(theirs).max()
            figures.append(Figure(title, "difference", float(distance)))
    return figures


def _measure_decoding(quick: bool) -> list[Figure]:
    inputs = {name: x for name, x in decoder_start(16).items() if name != "position_ids"}
    figures = []
    with racing("smollm2-q4", export_folder("smollm2-q4") / "model.onnx") as race:
        for threads in THREADS:
            with race.opened(threads, inputs) as pages:
                times = _alternated(pages, "timeDecoding", quick)
            figures += _figures(_title("4-bit SmolLM2, one token", threads), times, "at least 2")
    return figures


def _measure_start(quick: bool) -> list[Figure]:
    figures = []
    with racing("minilm", model_path("minilm")) as race:
        inputs = race.served(sentences(1, 16))
        for threads in THREADS:
            times = collections.defaultdict(list)
            for _ in range(1 + contest.rounds(quick)):  # The first round fills the cache.
                for name, options in race.options.items():
                    page, given = race.new_page(), options | {"threads": threads}
                    time.sleep(_CLOSING_SECONDS)
                    times[name].append(
                        call(page, "timeStart", {"options": given, "inputs": inputs})
                    )
                    page.close()
            title = _title("MiniLM 1×16, from the cache to the first answer", threads)
            figures += _figures(title, {name: t[1:] for name, t in times.items()}, "at least 5")
    folder = exported("minilm", model_path("minilm"))
    code = folder / "model.mjs", folder / "model.relaxed-simd.wasm"
    size = sum(file.stat().st_size for file in code) / 1e3
    return [*figures, Figure("MiniLM's script and module", RELAXED, size, "KB", goal="under 100")]


def summarize(figures: list[Figure]) -> list[Figure]:
    means = []
    for threads in THREADS:
        rows = {_title(row.title, threads) for row in ROWS.values() if row.in_mean}
        for column, goal in ((OVER_PEER, "at least 2"), (PLAIN_OVER_PEER, "at least 1.5")):
            means += geometric_mean(f"{_title(ALL, threads)},", figures, rows, column, goal)
    return means
