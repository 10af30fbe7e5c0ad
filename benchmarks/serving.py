"""`serve` and `map` against the Batcher in one process, on MiniLM requests of mixed length.

The clients share the server's cores, so they are as light as can be: kept connections, and
requests in the binary form that are built beforehand. Everything stays on 127.0.0.1.
"""

import asyncio
import json
import re
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import onnxkiln
from benchmarks import contest
from benchmarks.batching import mixed_requests, run_all
from benchmarks.figures import Figure
from benchmarks.suite import Inputs, model_path
from tests.support.servers import ONNXKILN, offline, serving

CLIENTS = 16


@dataclass
class Load:
    """What some clients saw."""

    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    statuses: Counter[int] = field(default_factory=Counter)


def measure(quick: bool = False) -> list[Figure]:
    with contest.load("minilm") as session, onnxkiln.Batcher(session) as batcher:
        return [*_server(batcher, quick), *_map(batcher, quick)]


def _flags() -> list[object]:
    options = contest.options_for("minilm")
    return ["--target", options["target"], "--cache-dir", options["cache_dir"]]


def _server(batcher: onnxkiln.Batcher, quick: bool) -> list[Figure]:
    requests = mixed_requests(32 if quick else 512)
    messages = [_message(request) for request in requests]
    direct, served = [], []
    with serving(model_path("minilm"), "--threads", contest.THREADS, *_flags()) as server:
        asyncio.run(exchange(server.port, messages, CLIENTS))
        for _ in range(1 if quick else 5):
            direct.append(asyncio.run(_in_process(batcher, requests)))
            served.append(asyncio.run(exchange(server.port, messages, CLIENTS)))
        peaks, statuses = [], Counter[int]()
        for clients, repeats in ((CLIENTS, 1), (4 * CLIENTS, 1), (4 * CLIENTS, 4)):
            with _peak_memory(server.process.pid) as peak:
                load = asyncio.run(exchange(server.port, messages * repeats, clients))
            peaks.append(peak[0])
            statuses += load.statuses
    assert all(load.statuses == {200: len(requests)} for load in served)

    row, heavy = f"serve, {CLIENTS} clients", f"serve, {4 * CLIENTS} clients"
    theirs, ours = ([load.seconds for load in loads] for loads in (direct, served))
    lost = statuses.total() - statuses[200] - statuses[503]
    return [
        _rate(f"Batcher, {CLIENTS} clients", len(requests), theirs),
        _rate(row, len(requests), ours),
        contest.ratio(row, "share of the Batcher", theirs, ours, "at least 0.75"),
        *(
            Figure.of(row, f"p{p}", (1e3 * np.percentile(x.latencies, p) for x in served), "ms")
            for p in (50, 99)
        ),
        Figure(row, "memory", peaks[0], "MiB"),
        Figure(heavy, "memory", peaks[1], "MiB"),
        Figure(f"{heavy}, four times as long", "memory", peaks[2], "MiB", goal="bounded"),
        Figure(heavy, "neither answered nor 503", lost, goal="0"),
    ]


def _map(batcher: onnxkiln.Batcher, quick: bool) -> list[Figure]:
    requests = mixed_requests(32 if quick else 1024)
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        run_all(batcher, requests)
        seconds.append(time.perf_counter() - start)
    rate = len(requests) / min(seconds)
    _, small_peak = _map_once(requests, quick)
    mapped, peak = _map_once(requests * 10, quick)
    row = f"map, {10 * len(requests)} rows"
    return [
        Figure("Batcher, all at once", "throughput", rate, "/s"),
        Figure(f"map, {len(requests)} rows", "memory", small_peak, "MiB"),
        Figure(row, "throughput", mapped, "/s"),
        Figure(row, "share of the Batcher", mapped / rate, "×", goal="at least 0.7"),
        Figure(row, "memory", peak, "MiB", goal="no more than for a tenth of the rows"),
    ]


def _map_once(requests: Sequence[Inputs], quick: bool) -> tuple[float, float]:
    """Rows a second between the first and the last report in mid-job, and the peak memory."""
    with tempfile.TemporaryDirectory() as folder:
        source, marks, said = Path(folder, "in.parquet"), [], []
        columns = {name: [request[name][0] for request in requests] for name in requests[0]}
        pq.write_table(pa.table({"id": range(len(requests)), **columns}), source)
        command = [*ONNXKILN, "map", model_path("minilm"), source, Path(folder, "out"), *_flags()]
        command += ["--batch-rows", 8] if quick else []
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with (
            subprocess.Popen(offline(command), text=True, **pipes) as job,
            _peak_memory(job.pid) as peak,
        ):
            for line in job.stderr:
                said.append(line)
                if found := re.match(r"(\d+) of \d+ rows$", line):
                    marks.append((int(found[1]), time.perf_counter()))
        assert job.returncode == 0, "".join(said)
    (first, start), (last, end) = marks[1], marks[-2]
    return (last - first) / (end - start), peak[0]


async def _in_process(batcher: onnxkiln.Batcher, requests: Sequence[Inputs]) -> Load:
    waiting = iter(requests)

    async def client(_: Load) -> None:
        for request in waiting:
            await batcher.run(request)

    return await _together(client, CLIENTS)


async def exchange(port: int, messages: Sequence[bytes], clients: int) -> Load:
    waiting = iter(messages)

    async def client(load: Load) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        for message in waiting:
            start = time.perf_counter()
            writer.write(message)
            head = await reader.readuntil(b"\r\n\r\n")
            if length := re.search(rb"\ncontent-length: (\d+)", head):
                await reader.readexactly(int(length[1]))
            else:
                await reader.readuntil(b"\r\n0\r\n\r\n")  # The last chunk of a stream.
            load.latencies.append(time.perf_counter() - start)
            load.statuses[int(head[9:12])] += 1
        writer.close()

    return await _together(client, clients)


async def _together(client: Callable[[Load], Awaitable[None]], count: int) -> Load:
    load, start = Load(), time.perf_counter()
    async with asyncio.timeout(300):
        await asyncio.gather(*(client(load) for _ in range(count)))
    load.seconds = time.perf_counter() - start
    return load


def _message(request: Inputs) -> bytes:
    inputs = [
        {
            "name": name,
            "datatype": "INT64",
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in request.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = head + b"".join(array.tobytes() for array in request.values())
    return post("/v2/models/model/infer", body, f"Inference-Header-Content-Length: {len(head)}")


def post(path: str, body: bytes, *headers: str) -> bytes:
    lines = f"POST {path} HTTP/1.1", "Host: 127.0.0.1", f"Content-Length: {len(body)}", *headers
    return "\r\n".join([*lines, "", ""]).encode() + body


def _rate(row: str, count: int, seconds: Sequence[float]) -> Figure:
    return Figure.of(row, "throughput", (count / each for each in seconds), "/s")


@contextmanager
def _peak_memory(pid: int) -> Iterator[list[float]]:
    """The most that a process and its descendants held together: proportional MiB, sampled."""
    peak, stop = [0.0], threading.Event()

    def sample() -> None:
        with suppress(psutil.Error):
            family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
            peak[0] = max(peak[0], sum(each.memory_full_info().pss for each in family) / 2**20)

    def keep_sampling() -> None:
        while not stop.wait(0.5):
            sample()
        sample()

    thread = threading.Thread(target=keep_sampling)
    thread.start()
    try:
        yield peak
    finally:
        stop.set()
        thread.join()
