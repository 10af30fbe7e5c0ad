"""Starts a child process, calls it, and reports how it ended."""

import os
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from onnxkiln.base.child.protocol import decode, receive, receive_at, send
from onnxkiln.base.errors import KilnError
from onnxkiln.base.system import python_executable

_TICK = 0.05  # Seconds between two calls of a watch.
_QUOTED_LINES = 8
_CRASHES = {"SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGTRAP"}
# This leaves a detached child a tenth of a busy core. At the lowest priority it would starve.
_NICER = 10


class Died(KilnError):
    """The child ended without an answer. The message continues "the process ..."."""

    def __init__(self, status: int, last_output: str = "") -> None:
        cause = {-each.value: each.name for each in signal.Signals}.get(status)
        self.status, self.is_crash = status, cause in _CRASHES
        if cause is None:
            how = f"crashed, with exit status {status}"
        elif self.is_crash:
            how = f"crashed with signal {cause}"
        else:
            hint = ", perhaps because memory ran out" if cause == "SIGKILL" else ""
            how = f"was killed by signal {cause}{hint}"
        super().__init__(how + last_output)


class Child:
    """A process that runs `module` and answers one call at a time. Closing it kills it.

    With `log_in`, what it prints goes to a temporary file in that folder, and otherwise to our
    standard error. With `utf8`, it runs in Python's UTF-8 mode even if this process does not.
    """

    def __init__(self, module: str, *, log_in: Path | str | None, utf8: bool = False) -> None:
        self._log = None if log_in is None else tempfile.TemporaryFile(dir=log_in)  # noqa: SIM115
        pipe = subprocess.PIPE
        self._process = _start(module, utf8, stdin=pipe, stdout=pipe, stderr=self._log)
        self.pid = self._process.pid
        self._replies: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read_replies, daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def call(self, *arguments: object, watch: Callable[[float], None] | None = None) -> Any:
        """Return or raise what the child's function does. Raises Died if the child ends first.

        `watch` is called regularly with the child's progress, and may raise. The child must then
        be closed.
        """
        # Writing blocks until the child reads, and the watch must be called in the meantime.
        threading.Thread(target=self._send, args=(arguments,), daemon=True).start()
        done = 0.0
        while True:
            try:
                reply = self._replies.get(timeout=_TICK)
            except queue.Empty:
                pass
            else:
                if reply is None:
                    raise Died(self._process.wait(), self.last_output())
                kind, value = decode(reply)
                if kind != "progress":
                    return _result(kind, value)
                done = max(done, value)
            if watch:
                watch(done)

    def last_output(self) -> str:
        """The last lines that it printed, each indented on a line of its own."""
        if self._log is None:
            return ""
        self._log.seek(0)
        # ONNX Runtime colours its lines, and on Windows writes them in UTF-16.
        text = self._log.read().replace(b"\0", b"").decode(errors="replace")
        lines = [line for line in re.sub(r"\x1b\[[\d;]*m", "", text).splitlines() if line.strip()]
        # After a fatal error, Python prints the stack with the innermost call first.
        fatal = next((at for at, line in enumerate(lines) if line.startswith("Fatal")), None)
        quoted = lines[-_QUOTED_LINES:] if fatal is None else lines[max(fatal - 3, 0) : fatal + 12]
        return "".join(f"\n  {line[:1000]}" for line in quoted)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in filter(None, (self._process.stdin, self._log)):
            with suppress(OSError):  # Part of a call may be unsent.
                stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, arguments: Sequence[object]) -> None:
        assert self._process.stdin is not None
        try:
            send(self._process.stdin, arguments)
        except Exception as error:
            self._process.kill()  # So that `call` does not wait for ever.
            if not isinstance(error, OSError | ValueError):  # Those mean that it was closed.
                raise

    def _read_replies(self) -> None:
        assert self._process.stdout is not None
        with suppress(EOFError, OSError), self._process.stdout as stream:
            while True:
                self._replies.put(receive(stream))
        self._process.wait()
        self._replies.put(None)


class Detached:
    """A process of low priority, which outlives this one and ignores its terminal.

    It answers calls in order, and exits when none is left. Calls and answers pass through unnamed
    files in `folder`. So neither side waits for the other, nothing is left behind, and a fork of
    this process can read the answers too.
    """

    def __init__(self, module: str, folder: Path) -> None:
        self._module, self._count, self._lock = module, 0, threading.Lock()
        self._calls, self._answers = (tempfile.TemporaryFile(dir=folder) for _ in range(2))  # noqa: SIM115
        for file in (self._calls, self._answers):
            weakref.finalize(self, file.close)
        self._process: subprocess.Popen[bytes] | None = None
        self._received: tuple[list[list[bytes]], int] = [], 0  # With the offset after them.

    @property
    def status(self) -> int | None:
        """Its exit status, once it has ended. A call that came as it ended has no answer."""
        return self._process.returncode if self._process else None

    def call(self, *arguments: object) -> int:
        """Add a call, and return its number. The first call starts the process."""
        with self._lock:
            send(self._calls, arguments)
            if self._process is None:
                streams = {"stdin": self._calls, "stdout": self._answers}
                self._process = _start_at_low_priority(self._module, **streams)
                threading.Thread(target=self._reap, daemon=True).start()
            self._count += 1
            return self._count - 1

    def has_answered(self, number: int) -> bool:
        return len(self._answers_up_to(number)) > number

    def result(self, number: int) -> Any:
        """Once the call is answered or the process has ended, do as `Child.call` does."""
        if len(answers := self._answers_up_to(number)) <= number:
            raise Died(self.status or 0)
        return _result(*decode(answers[number]))

    def _reap(self) -> None:
        assert self._process is not None
        self._process.wait()
        with self._lock, suppress(OSError, ValueError):
            self._calls.truncate(0)  # They may hold whole models.

    def _answers_up_to(self, number: int) -> list[list[bytes]]:
        answers, offset = self._received
        while len(answers) <= number and (found := receive_at(self._answers.fileno(), offset)):
            answers, offset = self._received = [*answers, found[0]], found[1]
        return answers


def _result(kind: str, value: Any) -> Any:
    if kind == "error":
        raise value
    return value


def _start(module: str, utf8: bool, **options: Any) -> "subprocess.Popen[bytes]":
    """The child finds the same packages as this process. `options` go to Popen."""
    python = str(python_executable())
    search = [*filter(None, sys.path), Path(__file__).parents[3]]
    flags = ["-P", "-X", f"utf8={int(utf8 or sys.flags.utf8_mode)}", "-X", "faulthandler"]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, search)), "PYTHONWARNINGS": ""}
    try:
        return subprocess.Popen(
            [python, *flags, "-m", module], env=os.environ | environment, **options
        )
    except OSError as error:
        raise KilnError(f"cannot start {python} as a child process: {error.strerror}") from error


def _start_at_low_priority(module: str, **streams: Any) -> "subprocess.Popen[bytes]":
    streams["stderr"] = subprocess.DEVNULL
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | subprocess.BELOW_NORMAL_PRIORITY_CLASS
        return _start(module, False, creationflags=flags, **streams)
    # It stays in our session, because Linux shares the CPU evenly between sessions.
    process = _start(module, False, process_group=0, **streams)
    with suppress(OSError):  # It has ended already.
        niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICER
        os.setpriority(os.PRIO_PROCESS, process.pid, niceness)
    return process
