"""`onnxkiln map` on a real Ray. Each start is inside a network namespace with only loopback."""

import ipaddress
import json
import re
import subprocess
import sys

import numpy as np
import pytest

from onnxkiln.cli.app import status_of
from tests.support.models import build, normal, save
from tests.support.servers import ONNXKILN, eventually, offline

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

TABLE = normal(100, 4)
POOLED = build(
    """(int64[N,L] ids) => (float[N,4] y) {
        e = Gather(table, ids)
        y = ReduceMax<axes=[1], keepdims=0>(e)
    }""",
    {"table": TABLE},
)


@pytest.fixture(scope="module")
def pq():
    import pyarrow.parquet

    return pyarrow.parquet


@pytest.fixture
def model(tmp_path):
    return save(POOLED, tmp_path)


def ids_of(row):
    return [(row * 7 + step) % 100 for step in range(1 + row % 5)]


def write_rows(path, rows, bad=(), **options):
    import pyarrow as pa
    import pyarrow.parquet as pq

    ids = [bad[row] if row in bad else ids_of(row) for row in rows]
    ids = pa.array(ids, pa.list_(pa.int64()))
    pq.write_table(pa.table({"id": rows, "note": ["n"] * len(rows), "ids": ids}), path, **options)
    return path


def assert_answers(table, count, bad=()):
    assert table["id"].to_pylist() == list(range(count))
    for row, y in enumerate(table["y"].to_pylist()):
        assert y == (None if row in bad else TABLE[ids_of(row)].max(0).tolist())


def test_a_local_job_answers_every_row_and_contacts_nothing_outside(tmp_path, model, pq):
    bad = {5: None, 700: [100]}
    (source := tmp_path / "in").mkdir()
    write_rows(source / "a.parquet", range(600), bad, row_group_size=250)
    write_rows(source / "b.parquet", range(600, 1000), bad)
    (output := tmp_path / "out").mkdir()
    (output / "part-99999.parquet").write_text("an earlier result")
    calls = tmp_path / "calls"
    watch = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", calls]
    command = [*ONNXKILN, "map", model, source, output, "--keep", "id", "--batch-rows", 64]
    done = subprocess.run(
        offline([*watch, *command, "--overwrite", "--json"]), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

    table = pq.read_table(output)
    assert table.column_names == ["id", "y", "error"]
    assert_answers(table, 1000, bad)
    assert [row for row, cause in enumerate(table["error"].to_pylist()) if cause] == list(bad)
    summary = json.loads(done.stdout)
    assert (summary["rows"], summary["bad_rows"]) == (1000, 2)
    assert f'row 5 of {source / "a.parquet"}: column "ids" is null' in done.stderr
    assert f"row 100 of {source / 'b.parquet'}: " in done.stderr
    assert "1000 of 1000 rows" in done.stderr
    assert not list(tmp_path.glob(".out*"))

    traced = calls.read_text()
    found = re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', traced)
    assert found
    assert [each for each in set(found) if not ipaddress.ip_address(each).is_loopback] == []
    assert "htons(53)" not in traced


def test_every_row_comes_out_once_when_a_worker_is_killed(tmp_path, model, pq):
    import psutil

    count = 40_000
    source = write_rows(tmp_path / "in.parquet", range(count), row_group_size=15_000)
    command = [*ONNXKILN, "map", model, source, tmp_path / "out", "--workers", 2]
    with subprocess.Popen(offline(command), stderr=subprocess.PIPE, text=True) as job:

        def reader():
            assert job.poll() is None, job.stderr.read()
            if len(list(tmp_path.glob(".out*/part-*"))) < 2:
                return None
            family = psutil.Process(job.pid).children(recursive=True)
            workers = [each for each in family if "PartWriter" in " ".join(each.cmdline())]
            return workers[0] if workers else None

        try:
            eventually(reader, 900).kill()
            assert not (tmp_path / "out").exists()
            _, complaints = job.communicate()
        finally:
            job.terminate()
    assert job.returncode == 0, complaints
    table = pq.read_table(tmp_path / "out")
    assert table.column_names == ["id", "note", "y", "error"]
    assert_answers(table, count)
    assert all(path.name.startswith("part-") for path in (tmp_path / "out").iterdir())


def test_a_running_cluster_takes_the_actor_class_and_jobs_by_address(tmp_path, model, pq):
    source = write_rows(tmp_path / "in.parquet", range(300))
    empty = write_rows(tmp_path / "empty.parquet", np.arange(0))
    program = f"""
import os, subprocess, ray
from onnxkiln.serving.ray import ModelActor
from onnxkiln.serving.ray import local_ray

with local_ray(cores=2):
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"]
    ray.data.read_parquet({str(source)!r}).map_batches(
        ModelActor,
        fn_constructor_args=[{str(model)!r}],
        compute=ray.data.ActorPoolStrategy(size=1),
        batch_size=128,
    ).write_parquet({str(tmp_path / "own")!r})
    address = ray.get_runtime_context().gcs_address
    for source, output in {[(str(source), "joined"), (str(empty), "none")]!r}:
        command = [*{ONNXKILN!r}, "map", {str(model)!r}, source, output, "--address", address]
        subprocess.run(command, check=True, cwd={str(tmp_path)!r})
"""
    done = subprocess.run(offline([sys.executable, "-c", program]), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_answers(pq.read_table(tmp_path / "own").sort_by("id"), 300)
    assert_answers(pq.read_table(tmp_path / "joined"), 300)
    assert pq.read_table(tmp_path / "none").column_names == ["id", "note", "y", "error"]


def test_mistakes_are_named_before_ray_starts(tmp_path, model, capsys, monkeypatch):
    from onnxkiln.serving.ray import mapping

    monkeypatch.setattr(mapping, "local_ray", lambda **_: pytest.fail("Ray was to be started"))
    source = write_rows(tmp_path / "in.parquet", range(3))
    (taken := tmp_path / "taken").mkdir()
    (taken / "thesis.txt").write_text("precious")
    for arguments, cause in (
        ([source, taken], "--overwrite"),
        ([source, taken, "--overwrite"], "holds thesis.txt"),
        ([source, source, "--overwrite"], "overlaps the input"),
        ([source, model, "--overwrite"], "is no result"),
        ([tmp_path / "absent.parquet", tmp_path / "out"], "does not exist"),
        ([model, tmp_path / "out"], "as Parquet"),
        ([source, tmp_path / "out", "--keep", "uid"], 'no column "uid"'),
    ):
        assert status_of(["map", str(model), *map(str, arguments)]) == 2
        assert cause in capsys.readouterr().err
    assert (taken / "thesis.txt").read_text() == "precious"
    assert not (tmp_path / "out").exists()


def test_a_part_that_keeps_killing_its_worker_ends_the_job(tmp_path, model):
    from onnxkiln.serving.ray.parts import Part, PartWriter

    part = Part("part-0.parquet", str(write_rows(tmp_path / "in.parquet", range(3))), 0, 3)
    writer = PartWriter(str(tmp_path), ["ids"], 8, {"model": model})

    def die(_):
        raise SystemExit

    for _ in range(4):
        with pytest.raises(SystemExit):
            writer._write(part, die)
    assert "4 workers died" in writer._report(part)["fault"]


def test_a_cursor_gives_any_ranges_in_any_order(tmp_path):
    from onnxkiln.serving.ray.parts import Cursor

    path = write_rows(tmp_path / "in.parquet", range(100), row_group_size=30)
    cursor = Cursor(str(path), ["id"], batch_rows=7)
    for start, stop in [(0, 5), (5, 31), (58, 100), (3, 4), (3, 4), (29, 30), (30, 61)]:
        rows = [row for table in cursor.read(start, stop) for row in table["id"].to_pylist()]
        assert rows == list(range(start, stop))
