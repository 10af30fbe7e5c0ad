"""The server under clients that hang up, stall or send much. Everything stays on 127.0.0.1."""

import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from benchmarks import contest
from benchmarks.figures import Figure
from tests.support import clients
from tests.support.clients import resident_mib, rows, sampling, seconds_for, send, steps
from tests.support.servers import Server, eventually, serving

CLIENTS = 32
PATIENCE = 40  # Seconds after which a server counts as never stopping.


def measure(scenario: str, quick: bool) -> list[Figure]:
    cache = contest.options_for("overload")["cache_dir"]
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--preload", "--threads", contest.THREADS, "--cache-dir", cache]
        with serving(clients.save_models(Path(folder)), *flags) as server:
            eventually(lambda: server.ask("/v2/health/ready")[0] == 200)
            return SCENARIOS[scenario](server, 4 if quick else CLIENTS)


def hang_up(server: Server, count: int) -> list[Figure]:
    with sampling(partial(resident_mib, server)) as sizes:
        for _ in range(4):
            connections = [send(server, "wide", rows(32)) for _ in range(count)]
            time.sleep(0.3)
            for connection in connections:
                connection.close()
        seconds_for(server, "/v2/models/wide/infer", rows(1))
    return _memory(f"4 groups of {count} clients hang up on 32 MiB answers", sizes)


def stall(server: Server, count: int) -> list[Figure]:
    with ExitStack() as stack, sampling(partial(resident_mib, server)) as sizes:
        for _ in range(count):
            stack.enter_context(send(server, "wide", rows(32)))
        time.sleep(3)
        seconds_for(server, "/v2/models/wide/infer", rows(1))
    return _memory(f"{count} clients do not read their 32 MiB answers", sizes)


def abandon(server: Server, count: int) -> list[Figure]:
    ask = partial(seconds_for, server, "/v2/models/slow/infer", steps(10))
    alone = min(ask() for _ in range(3))
    connections = [send(server, "slow", steps(100)) for _ in range(count)]
    time.sleep(0.2)
    for connection in connections:
        connection.close()
    row = f"a request after {count} long ones whose clients left"
    return [
        Figure(row, "alone", 1e3 * alone, "ms"),
        Figure(row, "latency", 1e3 * ask(), "ms", goal="about that of a request alone"),
    ]


def stop(server: Server, _: int) -> list[Figure]:
    with send(server, "wide", rows(32)) as stalled:
        stalled.recv(1)
        start = time.perf_counter()
        server.process.send_signal(signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            server.process.wait(PATIENCE)
        seconds = time.perf_counter() - start
    return [Figure("SIGTERM with a stalled client", "until exit", seconds, "s", goal="at most 18")]


def long_json(server: Server, count: int) -> list[Figure]:
    figures = []
    for form, element in {"flat": b"0.25", "nested": b"[1]"}.items():
        body, _ = clients.long_json(60 * 10**6 * count // CLIENTS, element)
        health = partial(seconds_for, server, "/v2/health/live")
        with sampling(health) as waits, ThreadPoolExecutor(2) as pool:
            times = list(
                pool.map(partial(seconds_for, server, "/v2/models/total/infer"), [body] * 2)
            )
        row = f"2 {form} JSON bodies of {len(body) / 1e6:.0f} MB"
        figures += [
            Figure(row, "latency", 1e3 * max(times), "ms"),
            Figure(row, "slowest health answer", 1e3 * max(waits), "ms", goal="at most 1,000"),
        ]
    return figures


def _memory(row: str, sizes: list[float]) -> list[Figure]:
    return [
        Figure(row, "memory before", sizes[0], "MiB"),
        Figure(row, "peak memory", max(sizes), "MiB", goal="at most 600"),
    ]


SCENARIOS = {
    "hang-up": hang_up,
    "stall": stall,
    "abandon": abandon,
    "stop": stop,
    "json": long_json,
}
