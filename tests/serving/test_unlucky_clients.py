"""Clients that hang up, stall or send much cost the server a bounded amount, and others nothing."""

import json
import select
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from onnx import numpy_helper

from tests.support import clients
from tests.support.clients import MIB, resident_mib, rows, sampling, send, steps
from tests.support.servers import eventually, serving

pytestmark = pytest.mark.system

ENDLESS = 10**12
W = numpy_helper.to_array(clients.WIDE.graph.initializer[0])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return clients.save_models(tmp_path_factory.mktemp("unlucky"))


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-answers", "64MiB", "--client-timeout", 300) as running:
        yield running
        assert "Traceback" not in running.log.read_text()


def metric(server, name):
    lines = server.ask("/metrics")[1].decode().splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"onnxkiln_{name}"))


def children_of(server):
    import psutil

    return psutil.Process(server.process.pid).children()


def test_unread_answers_are_bounded_and_leave_room_for_small_ones(server):
    assert server.ask("/v2/models/wide/infer", rows(1))[0] == 200
    runs = 'batch_size_sum{model="wide"}'
    before = metric(server, runs)
    with ExitStack() as stack, sampling(lambda: resident_mib(server)) as sizes:
        for _ in range(48):
            stack.enter_context(send(server, "wide", rows(16)))
        eventually(lambda: metric(server, runs) >= before + 48)
        assert server.ask("/v2/models/wide/infer", rows(1))[0] == 200
    assert max(sizes) - sizes[0] < 400  # The answers come to 768 MiB.
    eventually(lambda: resident_mib(server) - sizes[0] < 40)


def test_answers_wait_their_turn_and_may_exceed_the_budget(server):
    def ask(count):
        status, content = server.ask("/v2/models/wide/infer", rows(count))
        assert status == 200
        assert (np.frombuffer(content[-count * MIB :], np.float32).reshape(count, -1) == W).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ask, [24] * 7 + [80]))


def test_a_long_json_answer_is_whole(server):
    _, answer = server.ask("/v2/models/wide/infer", rows(2, binary=False))
    np.testing.assert_array_equal(np.float32(answer["outputs"][0]["data"]), np.tile(W, 2))


def test_a_stalled_client_is_dropped_and_gives_its_room_back(folder):
    with serving(folder / "wide.onnx", "--max-answers", "64MiB", "--client-timeout", 1) as server:
        with send(server, "wide", rows(48)) as stalled:
            stalled.recv(1)
            eventually(lambda: server.ask("/v2/models/wide/infer", rows(48))[0] == 200)
            received = 0
            with suppress(ConnectionResetError):
                while piece := stalled.recv(MIB):
                    received += len(piece)
            assert received < 48 * MIB
        with send(server, "wide", rows(1), missing=1) as halfway:
            assert halfway.recv(12) == b"HTTP/1.1 408"


def test_clients_that_stall_before_their_body_are_dropped(tmp_path):
    live = b"GET /v2/health/live HTTP/1.1\r\nHost: x\r\n"
    refused = b"POST /nowhere HTTP/1.1\r\nHost: x\r\nContent-Length: 100000\r\n\r\n"
    # What each client sends at first, and then again and again.
    habits = [
        (b"", b""),
        (b"GET /v2/hea", b""),
        (b"", b"\r\n"),
        (live, b"Again: 1\r\n"),
        (live + b"\r\n", b""),
        (live + b"\r\n" + live + b"\r\n" + live, b"a"),
        (refused, b"a"),
    ]
    with serving(tmp_path, "--client-timeout", 1) as server, ExitStack() as stack:
        assert server.ask("/v2/health/live")[0] == 200
        connected = {}
        for first, again in habits:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            connection.sendall(first)
            connected[connection] = again

        def is_dropped(connection):
            try:
                connection.sendall(connected[connection])
                return select.select([connection], [], [], 0)[0] and not connection.recv(MIB)
            except ConnectionError:
                return True

        eventually(lambda: all([*map(is_dropped, connected)]), seconds=20)
        assert "Traceback" not in server.log.read_text()


def test_endless_headers_are_cut_off(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nLong: ")
        with pytest.raises(ConnectionError):
            connection.sendall(b"a" * 64 * MIB)


@pytest.mark.parametrize("target", ["native", "ort"])
def test_endless_runs_hold_up_neither_their_batch_mates_nor_later_requests(folder, target):
    flags = "--target", target, "--max-wait", 0.5, "--threads", 1
    with serving(folder / "slow.onnx", *flags) as server, ExitStack() as stack:
        expected = server.ask("/v2/models/slow/infer", steps(2))
        assert expected[0] == 200
        for _ in range(5):
            last = stack.enter_context(send(server, "slow", steps(ENDLESS)))
        for _ in range(3):
            assert server.ask("/v2/models/slow/infer", steps(2)) == expected
        last.sendall(b"GET /v2 HTTP/1.1\r\nHost: x\r\n\r\n")  # Pipelined behind an endless one.
        assert not select.select([last], [], [], 0.1)[0]
        stack.close()
        eventually(lambda: metric(server, 'requests_total{model="slow",status="499"}') == 5, 60)


def test_an_endless_run_ends_when_the_servers_time_for_it_is_up(folder):
    with serving(folder / "slow.onnx", "--request-timeout", 1) as server:
        for parameters in ({}, {"timeout": 10**12}):
            request = steps(ENDLESS) | {"parameters": parameters}
            status, answer = server.ask("/v2/models/slow/infer", request)
            assert status == 504 and "timeout of 1 s" in answer["error"]


@pytest.mark.parametrize("target", ["native", "ort"])
def test_requests_whose_clients_left_are_stopped_or_never_run(folder, target):
    with serving(folder / "slow.onnx", "--target", target, "--max-batch", 2) as server:
        assert server.ask("/v2/models/slow/infer", steps(1))[0] == 200
        padded = json.dumps(steps(ENDLESS)).encode().ljust(200_000)  # The server pauses reading.
        with ExitStack() as stack:
            for body in [padded, steps(ENDLESS)] * 8:
                stack.enter_context(send(server, "slow", body))
            eventually(lambda: metric(server, "queue_depth") >= 4)
        assert server.ask("/v2/models/slow/infer", steps(1))[0] == 200
        eventually(lambda: metric(server, 'requests_total{model="slow",status="499"}') == 16)


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_has_a_deadline(folder, workers):
    flags = ["--workers", workers, "--shutdown-timeout", 0.5, "--client-timeout", 600]
    with serving(folder, *flags) as server, ExitStack() as stack:
        assert server.ask("/v2/models/slow/infer", steps(1))[0] == 200
        stack.enter_context(send(server, "slow", steps(ENDLESS)))
        stack.enter_context(send(server, "wide", rows(1), missing=1))
        stack.enter_context(send(server, "wide", rows(32))).recv(1)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(120) == 0
        assert "Traceback" not in server.log.read_text()


def test_long_json_is_decoded_beside_the_server(server):
    body, count = clients.long_json(MIB)

    def total():
        return server.ask("/v2/models/total/infer", body)[1]["outputs"][0]["data"]

    assert total() == [count]
    status, answer = server.ask("/v2/models/total/infer", body.replace(b"[1]]", b"[true]]"))
    assert (status, answer) == (400, {"error": 'input "x": FP32 cannot hold true'})

    # With the decoder stopped, its request waits and nothing else does.
    (decoder,) = children_of(server)
    decoder.suspend()
    with send(server, "total", body):
        assert server.ask("/v2/health/live")[0] == 200
        assert server.ask("/v2/models/total/infer", rows(3))[0] == 200
        eventually(lambda: total() == [count] and len(children_of(server)) == 2)
    eventually(lambda: decoder not in children_of(server))

    children_of(server)[0].kill()
    eventually(lambda: not children_of(server))
    eventually(lambda: server.ask("/v2/models/total/infer", body)[0] == 200)


def test_options_of_the_repository_cannot_be_long(server):
    assert server.ask("/v2/repository/index", b"{}".ljust(MIB))[0] == 413
