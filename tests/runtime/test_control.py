"""Stopping a run that is under way."""

import signal
import threading

import numpy as np
import pytest

import onnxkiln
from onnxkiln import Cancelled
from tests.support.models import assert_close, build, normal
from tests.support.sessions import TARGETS

LAYERS = 200
ROTATION = np.linalg.qr(normal(256, 256))[0]


@pytest.fixture(scope="module", params=TARGETS)
def session(request):
    layers = "\n".join(f"x{n + 1} = MatMul(x{n}, w)" for n in range(LAYERS))
    model = build(f"(float[N,256] x0) => (float[N,256] x{LAYERS}) {{ {layers} }}", {"w": ROTATION})
    with onnxkiln.load(model, target=request.param, threads=1) as session:
        yield session
        x = normal(3, 256)
        expected = (x @ np.linalg.matrix_power(ROTATION.astype(float), LAYERS)).astype(np.float32)
        assert_close(session.run({"x0": x}), {f"x{LAYERS}": expected}, 1e-3)


@pytest.fixture
def long_run(session):
    """Half a TFLOP. The buffer is written last, so it shows whether the run got to its end."""
    buffer = np.zeros((20_000, 256), np.float32)
    inputs = {"x0": np.ones_like(buffer)}
    yield lambda **control: session.run(inputs, out={f"x{LAYERS}": buffer}, **control)
    assert not buffer.any()


def test_a_timeout_stops_it(long_run):
    with pytest.raises(Cancelled, match=r"timeout of 0\.05 s"):
        long_run(timeout=0.05)


def test_an_event_stops_it(long_run):
    cancel, shares = threading.Event(), []

    def progress(share):
        shares.append(share)
        if share > 0:
            cancel.set()

    with pytest.raises(Cancelled, match="cancelled"):
        long_run(cancel=cancel, progress=progress)
    assert 0 < shares[-1] < 1


def test_an_error_in_the_progress_callback_stops_it_and_reaches_the_caller(long_run):
    def progress(share):
        if share > 0:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        long_run(progress=progress)


def test_ctrl_c_stops_it_even_after_quick_runs(session, long_run):
    session.run({"x0": normal(1, 256)})
    interrupt = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            long_run()
    finally:
        interrupt.cancel()
        signal.signal(signal.SIGINT, handler)
