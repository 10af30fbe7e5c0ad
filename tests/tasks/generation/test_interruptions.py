"""Ctrl-C or a fork in the middle of one call harms no other."""

import contextlib
import itertools
import os
import signal
import sys
import threading

import pytest

from onnxkiln import Generator
from onnxkiln.tasks.generation import steps as batching
from tests.support import decoders
from tests.support.chats import chat_folder
from tests.support.decoders import export_folder, greedy

PROMPT = [40, 3, 200, 17, 5]
SAMPLED = {"max_new_tokens": 3, "temperature": 3.0, "seed": 1, "stop": (), "timeout": 60}
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


def ids(tokens):
    return [token.id for token in tokens]


@pytest.fixture(scope="module", params=["native", "ort"])
def generator(request, tmp_path_factory):
    files = {"model.onnx": decoders.decoder(), "tokenizer.json": None}
    folder = export_folder(tmp_path_factory.mktemp("export"), files)
    with Generator(folder, target=request.param, threads=1) as generator:
        yield generator


@contextlib.contextmanager
def interrupted_at(count):
    """Ctrl-C before the line of that number, of those that generation and its streams run."""
    lines, before = itertools.count(), sys.gettrace()
    watched = (
        "steps.py",
        "scheduler.py",
        "callers.py",
        "sampling.py",
        "stream.py",
        "sequence.py",
        "prefix_cache.py",
        "speculation.py",
        "grammar.py",
    )
    watched += (f"runtime{os.sep}state.py",)

    def trace(frame, event, _):
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        is_watched = frame.f_code.co_filename.endswith(watched)
        return trace if is_watched and not frame.f_code.co_name.startswith("<") else None

    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


def survives_ctrl_c(generator, prompt, options):
    """Interrupt another call at each line in turn, while it takes steps for this one too."""
    wanted = list(generator.generate(prompt, **options))

    def lines_run(count):
        other = generator.generate(prompt, **options)
        first, interrupted = next(other), generator.generate([5], 1, stop=())
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(count) as lines:
            ids(interrupted)
        assert [first, *other] == wanted, f"after line {count}"
        return next(lines)

    # Go on until a call ends before the line at which it was to be interrupted.
    return next(count for count in itertools.count() if lines_run(count) <= count) > 100


def test_ctrl_c_at_any_line_of_a_shared_step_leaves_the_other_call_alone(generator):
    assert survives_ctrl_c(generator, PROMPT, SAMPLED)


@pytest.mark.slow
def test_so_it_does_while_that_call_verifies_guesses_under_a_schema(tmp_path):
    options = {"schema": {"const": "AAAAB"}, "logprobs": 0, "timeout": 60}
    with Generator(chat_folder(tmp_path), target="native", threads=1) as generator:
        assert survives_ctrl_c(generator, [*b'"AAAAA' * 5], options)


def holds_in_a_child(condition):
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if condition() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@forks
def test_an_iterator_goes_on_in_a_child_that_also_generates(generator):
    wanted, tokens = greedy(PROMPT, 12), generator.generate(PROMPT, 12, stop=())
    next(tokens)
    assert holds_in_a_child(
        lambda: ids(generator.generate([2], 3, stop=())) and ids(tokens) == wanted[1:]
    )
    assert ids(tokens) == wanted[1:]


@forks
def test_a_child_redoes_the_step_that_another_thread_was_taking(generator, monkeypatch):
    wanted, tokens = greedy(PROMPT, 12), generator.generate(PROMPT, 12, stop=())
    next(tokens)
    stepped, go_on, step = threading.Event(), threading.Event(), batching.step_together

    def step_and_wait(steps):
        answers = step(steps)
        if threading.current_thread() is thread:
            stepped.set()
            go_on.wait(60)
        return answers

    monkeypatch.setattr(batching, "step_together", step_and_wait)
    thread = threading.Thread(target=lambda: ids(generator.generate([2], 3, stop=())))
    thread.start()
    assert stepped.wait(60)
    is_right = holds_in_a_child(lambda: ids(tokens) == wanted[1:])
    go_on.set()
    thread.join()
    assert is_right and ids(tokens) == wanted[1:]
