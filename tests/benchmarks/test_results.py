from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.__main__ import KEPT, ROOT
from benchmarks.figures import ALL, Figure
from benchmarks.results import Results
from benchmarks.suite import ROWS


def record(folder, key, speed):
    title = ROWS[key].title
    times = [Figure(title, "onnxkiln", 8 / speed, "ms"), Figure(title, "ORT", 8, "ms")]
    ratio = Figure.of(title, "speed over ORT", [speed / 2, speed, speed * 2], "×")
    Results(folder).record("latency", key, [*times, ratio])


def test_separate_runs_merge_and_the_mean_covers_them_all(tmp_path):
    record(tmp_path, "minilm-1x128", 9.0)
    record(tmp_path, "minilm-1x16", 1.0)
    record(tmp_path, "minilm-1x128", 4.0)
    text = Results(tmp_path).markdown()
    assert "| MiniLM 1×128 | 2.00 ms | 8 ms | 4.00× (2.00–8.00) |" in text
    assert "| MiniLM, mean of 2 of 4 rows |  |  | 2.00× (1.00–4.00) |" in text


def test_a_failure_takes_the_place_of_the_old_figures(tmp_path):
    record(tmp_path, "vit", 2.0)
    Results(tmp_path).record("latency", "vit", [], "it broke")
    assert Results(tmp_path).figures("latency") == []
    assert "vit failed: it broke" in Results(tmp_path).markdown()


def test_the_charts_bars_are_as_long_as_the_speeds(tmp_path):
    record(tmp_path, "vit", 0.5)
    svg = ElementTree.fromstring(chart.draw(Results(tmp_path).figures("latency")))
    ours, theirs = (float(bar.get("width")) for bar in svg.findall("{*}rect")[-2:])
    assert ours / theirs == pytest.approx(0.5)


def test_the_headline_mean_leaves_out_kokoro_and_silero(tmp_path):
    for key, speed in (("vit", 2.0), ("kokoro", 50.0), ("silero", 50.0)):
        record(tmp_path, key, speed)
    text = Results(tmp_path).markdown()
    assert f"| Geometric mean of 1 of {len(ROWS) - 6} rows |  |  | 2.00× " in text
    assert "| Kokoro |" in text and "| Silero VAD |" in text


def test_a_page_keeps_its_prose_and_gets_tables_that_name_their_machine(tmp_path):
    page, results = "Before\n<!-- table: idle -->\n<!-- end -->\nAfter\n", Results(tmp_path)
    for value in (111, 222):
        results.record("idle", "", [Figure("a session", "ticks", value, goal="few")])
        page = results.filled(page)
    assert page.startswith("Before\n") and page.endswith("After\n")
    assert "| 222 |" in page and "| 111 |" not in page
    assert "cores of" in page and "few" not in page


def test_the_manual_shows_what_is_recorded():
    results = Results(KEPT)
    page = (ROOT / "docs/performance.md").read_text("utf-8")
    assert results.filled(page) == page
    assert (KEPT / "speed.svg").read_text("utf-8") == chart.draw(results.figures("latency"))
    readme = " ".join((ROOT / "README.md").read_text("utf-8").split())
    over_ort, over_best = (f.value for f in results.figures("latency") if f.row.startswith(ALL))
    assert f"{over_ort:.2f} times as fast as ONNX Runtime and {over_best:.2f} times" in readme
