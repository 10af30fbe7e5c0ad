from xml.etree import ElementTree

import pytest

from benchmarks import chart
from benchmarks.figures import Figure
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
    assert "| Geometric mean, MiniLM (2 of 4 rows) |  |  | 2.00× (1.00–4.00) |" in text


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


def test_a_page_keeps_its_prose_and_gets_new_tables(tmp_path):
    page, results = tmp_path / "page.md", Results(tmp_path)
    page.write_text("# Prose\n\n")
    for value in (111, 222):
        results.record("idle", "", [Figure("a session", "ticks", value)])
        results.write_into(page)
    text = page.read_text("utf-8")
    assert text.startswith("# Prose") and "| 222 |" in text and "| 111 |" not in text
