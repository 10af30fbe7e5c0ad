"""Clients that hang up, stall or send much, and the models that make this costly for a server."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import numpy as np

from tests.support.models import build, normal, save

MIB = 1 << 20
WIDTH = 512

# Each row of its answer is 1 MiB.
WIDE = build(
    f"(float[N,1] x) => (float[N,{MIB // 4}] y) {{ y = Mul(x, w) }}", {"w": normal(MIB // 4)}
)
# It takes as long as it is told to.
SLOW = build(
    f"""(int64 n) => (float y) {{
        z = Loop(n, "", w) <body = step (int64 i, bool c, float[{WIDTH},{WIDTH}] a)
            => (bool d, float[{WIDTH},{WIDTH}] b)
            {{ d = Identity(c) p = MatMul(a, w) b = Tanh(p) }}>
        y = ReduceSum <keepdims = 0> (z)
    }}""",
    {"w": normal(WIDTH, WIDTH) / np.float32(WIDTH**0.5)},
)
TOTAL = build("(float[N,1] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }")


def save_models(folder):
    for name, model in {"wide": WIDE, "slow": SLOW, "total": TOTAL}.items():
        save(model, folder, f"{name}.onnx")
    return folder


def rows(count, *, binary=True):
    entry = {"name": "x", "datatype": "FP32", "shape": [count, 1], "data": [1] * count}
    return {"inputs": [entry], "parameters": {"binary_data_output": binary}}


def steps(count):
    return {"inputs": [{"name": "n", "datatype": "INT64", "shape": [], "data": [count]}]}


def long_json(size, element=b"[1]"):
    """A request for TOTAL of about `size` bytes, and its count of elements."""
    count = size // (len(element) + 1)
    head = b'{"inputs":[{"name":"x","datatype":"FP32","shape":[%d,1],"data":[' % count
    return head + (element + b",") * (count - 1) + element + b"]}]}", count


def send(server, model, body, missing=0):
    """Send a request, less its last `missing` bytes, and return the socket without reading."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    head = (
        f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    connection.sendall(head.encode() + data[: len(data) - missing])
    return connection


@contextmanager
def sampling(measure, pause=0.01):
    """Call `measure` again and again during the block, and give the list of its results."""
    results, stop = [measure()], threading.Event()

    def sample():
        while not stop.wait(pause):
            results.append(measure())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield results
    finally:
        stop.set()
        thread.join()


def resident_mib(server):
    import psutil

    return psutil.Process(server.process.pid).memory_info().rss / MIB


def seconds_for(server, path, body=None):
    start = time.perf_counter()
    assert server.ask(path, body)[0] == 200
    return time.perf_counter() - start
