"""Models come, change and go, and the server stops, without a request being lost."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import onnx
import pytest

import onnxkiln
from tests.support.models import build, normal, save
from tests.support.servers import eventually, serving

pytestmark = pytest.mark.system

WIDTH = 2048
WEIGHT_BYTES = WIDTH * WIDTH * 4
HEAVY = build(
    f"(float[N,{WIDTH}] x) => (float[N,{WIDTH}] y) {{ y = MatMul(x, w) }}",
    {"w": normal(WIDTH, WIDTH)},
)


def scaling(factor):
    return build("(float[N,1] x) => (float[N,1] y) { y = Mul(x, k) }", {"k": float(factor)})


def infer(server, name, width=1, **fields):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, width], "data": [1] * width}
    return server.ask(f"/v2/models/{name}/infer", {"inputs": [entry], **fields})


def factor_of(server, name):
    status, answer = infer(server, name)
    assert status == 200, answer
    return answer["outputs"][0]["data"][0]


def state_of(server, name):
    _, index = server.ask("/v2/repository/index", b"")
    return next((entry["state"] for entry in index if entry["name"] == name), None)


def weights_in(process):
    """The resident and the proportional bytes of a process's large mappings from the cache."""
    import psutil

    maps = psutil.Process(process).memory_maps()
    cached = [each for each in maps if "/cache" in each.path and each.size >= WEIGHT_BYTES]
    return sum(each.rss for each in cached), sum(each.pss for each in cached)


@contextmanager
def traffic(server, name):
    """Ask without a pause during the block. Gives the answers so far; any failure is raised."""
    stop, seen = threading.Event(), []

    def ask():
        while not stop.wait(0.01):
            seen.append(factor_of(server, name))

    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        try:
            yield seen
        finally:
            stop.set()
            for client in clients:
                client.result()


def test_files_are_replaced_added_and_removed_without_a_failed_request(tmp_path):
    (first := tmp_path / "m" / "1").mkdir(parents=True)
    path = save(scaling(2), first)
    with serving(tmp_path) as server:
        with traffic(server, "m") as seen:
            eventually(lambda: 2 in seen)
            path.write_bytes(scaling(3).SerializeToString()[:20])  # A copy that is halfway.
            eventually(lambda: "cannot be loaded" in server.log.read_text())
            onnx.save(scaling(3), path)
            eventually(lambda: 3 in seen)
            (second := tmp_path / "m" / "2").mkdir()
            save(scaling(4), tmp_path, ".draft").replace(second / "model.onnx")
            eventually(lambda: 4 in seen)

        assert infer(server, "new")[0] == 404
        added = save(scaling(2), tmp_path, "new.onnx")
        assert factor_of(server, "new") == 2
        added.unlink()
        eventually(lambda: infer(server, "new")[0] == 404)


def test_external_data_is_replaced_or_written_in_place_without_a_failed_request(tmp_path):
    external = {"save_as_external_data": True, "location": "k.bin", "size_threshold": 0}
    onnx.save(scaling(2), tmp_path / "m.onnx", **external)
    with serving(tmp_path) as server, traffic(server, "m") as seen:
        eventually(lambda: 2 in seen)
        (tmp_path / ".draft").write_bytes(np.float32(3).tobytes())
        (tmp_path / ".draft").replace(tmp_path / "k.bin")
        eventually(lambda: 3 in seen)
        with (tmp_path / "k.bin").open("r+b") as file:
            file.write(np.float32(4).tobytes())
        eventually(lambda: 4 in seen)
        assert server.log.read_text().count("loaded model") == 3


def test_a_kiln_file_may_be_overwritten_in_place(tmp_path):
    (folder := tmp_path / "models").mkdir()
    onnxkiln.prepare(scaling(2), folder / "m.kiln")
    onnxkiln.prepare(scaling(3), tmp_path / "next.kiln")
    with serving(folder) as server, traffic(server, "m") as seen:
        eventually(lambda: 2 in seen)
        with (folder / "m.kiln").open("wb") as file:
            count = len(seen)
            eventually(lambda: len(seen) > count + 4 or server.process.poll())
            file.write((tmp_path / "next.kiln").read_bytes())
        eventually(lambda: 3 in seen or server.process.poll())
    assert set(seen) == {2, 3}


def test_preparing_blocks_neither_health_nor_other_models(tmp_path, empty_cache):
    import psutil

    (folder := tmp_path / "models").mkdir()
    save(scaling(2), folder, "quick.onnx")
    save(scaling(3), folder, "slow.onnx")
    with serving(folder) as server, ThreadPoolExecutor(1) as pool:
        assert factor_of(server, "quick") == 2
        waiting = pool.submit(factor_of, server, "slow")
        (preparing,) = eventually(psutil.Process(server.process.pid).children)
        preparing.suspend()
        try:
            assert state_of(server, "slow") == "LOADING"
            assert server.ask("/v2/models/slow/ready")[0] == 400
            assert server.ask("/v2/health/live")[0] == server.ask("/v2/health/ready")[0] == 200
            assert factor_of(server, "quick") == 2
        finally:
            preparing.resume()
        assert waiting.result() == 3


def test_an_idle_model_gives_its_memory_back_and_returns_on_demand(tmp_path):
    save(HEAVY, tmp_path, "heavy.onnx")
    with serving(tmp_path, "--preload", "--idle-timeout", 3) as server:
        eventually(lambda: server.ask("/v2/health/ready")[0] == 200)
        assert state_of(server, "heavy") == "READY"
        status, before = infer(server, "heavy", WIDTH)
        assert status == 200
        assert weights_in(server.process.pid)[0] >= WEIGHT_BYTES
        eventually(lambda: weights_in(server.process.pid)[0] == 0)
        assert state_of(server, "heavy") == "UNAVAILABLE"
        assert server.ask("/v2/models/heavy/ready")[0] == 200
        assert infer(server, "heavy", WIDTH) == (200, before)


def test_workers_share_weights_metrics_and_commands(tmp_path):
    import psutil

    save(HEAVY, tmp_path, "heavy.onnx")
    with serving(tmp_path, "--workers", 2, "--preload") as server:
        eventually(lambda: server.log.read_text().count("loaded model") == 2)
        workers = [each.pid for each in psutil.Process(server.process.pid).children()]
        sent = 0

        def both_have_run():
            nonlocal sent
            with ThreadPoolExecutor(8) as pool:
                statuses = list(pool.map(lambda _: infer(server, "heavy", WIDTH)[0], range(16)))
            assert set(statuses) == {200}
            sent += len(statuses)
            return sum(weights_in(pid)[0] >= WEIGHT_BYTES for pid in workers) == 2

        eventually(both_have_run)
        resident, proportional = map(sum, zip(*map(weights_in, workers), strict=True))
        assert proportional < 0.6 * resident
        counted = f'onnxkiln_requests_total{{model="heavy",status="200"}} {sent}.0'
        assert counted in server.ask("/metrics")[1].decode()

        assert server.ask("/v2/repository/models/heavy/unload", b"")[0] == 200
        assert {server.ask("/v2/models/heavy/ready")[0] for _ in range(10)} == {400}
        eventually(lambda: not any(weights_in(pid)[0] for pid in workers))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(120) == 0


def test_a_full_queue_gets_503_and_sigterm_finishes_what_was_accepted(tmp_path):
    save(scaling(2), tmp_path, "m.onnx")
    with (
        serving(tmp_path, "--preload", "--max-queue", 3, "--max-wait", 5) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        eventually(lambda: server.ask("/v2/health/ready")[0] == 200)
        assert infer(server, "m", parameters={"timeout": 1000})[0] == 504

        accepted = [pool.submit(factor_of, server, "m") for _ in range(3)]
        full = b'onnxkiln_queue_depth{model="m",version="1"} 3.0'
        eventually(lambda: full in server.ask("/metrics")[1])
        status, answer = infer(server, "m")
        assert (status, list(answer)) == (503, ["error"])

        server.process.send_signal(signal.SIGTERM)
        assert [each.result() for each in accepted] == [2, 2, 2]
        assert server.process.wait(120) == 0
