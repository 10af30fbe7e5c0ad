"""The messages between a parent and its child process, and the child's loop.

The parent sends the arguments of a call. The child replies with ("progress", share) any number of
times, and then with ("result", value) or ("error", exception). A message is a marker line, the
lengths of its blocks, a pickle, and the pickle's large buffers, which are not copied into it.
"""

import mmap
import os
import pickle
import queue
import signal
import stat
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NoReturn, Protocol

from onnxkiln.base.errors import KilnError

# Python's start-up can print to standard output before the child takes it over.
_MARKER = b"\0onnxkiln\n"
_LENGTH = struct.Struct("<Q")

_replies: IO[bytes]


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...

    def readline(self) -> bytes: ...


def send(stream: IO[bytes], message: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(message, protocol=5, buffer_callback=buffers.append)
    blocks = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    lengths = map(_LENGTH.pack, [len(blocks), *map(len, blocks)])
    stream.writelines([_MARKER, *lengths, *blocks])
    stream.flush()


def receive(stream: Readable) -> list[bytes]:
    """Read the blocks of the next message. Raises EOFError if the stream ends before it does."""

    def read(size: int) -> bytes:
        if len(data := stream.read(size)) < size:
            raise EOFError
        return data

    while not (line := stream.readline()).endswith(_MARKER):
        if not line:
            raise EOFError
    (count,) = _LENGTH.unpack(read(_LENGTH.size))
    return [read(size) for (size,) in _LENGTH.iter_unpack(read(count * _LENGTH.size))]


def receive_at(descriptor: int, offset: int) -> tuple[list[bytes], int] | None:
    """The message at an offset of a file, and where it ends. None if it is not whole yet.

    The file is mapped, because reading would move the position that other processes share.
    """
    if (size := os.fstat(descriptor).st_size) > offset:
        with mmap.mmap(descriptor, size, access=mmap.ACCESS_READ) as view, suppress(EOFError):
            view.seek(offset)
            return receive(view), view.tell()
    return None


def decode(blocks: list[bytes]) -> Any:
    """Arrays in the message are read-only views of its blocks."""
    return pickle.loads(blocks[0], buffers=blocks[1:])


def serve(
    function: Callable[..., object], after_call: Callable[[], None] | None = None
) -> NoReturn:
    """Answer the parent's calls of `function`, and exit as soon as the parent has gone.

    A KilnError or an OSError is raised in the parent. Any other exception ends the child.
    """
    global _replies
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent gets Ctrl-C too, and ends the child.
    # On Windows, a blocked read of standard input stops libraries such as NumPy's from loading. So
    # calls are read from a copy of that descriptor. What libraries print goes to standard error.
    requests, _replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    if stat.S_ISREG(os.fstat(requests.fileno()).st_mode):  # It is detached.
        offset = 0
        while found := receive_at(requests.fileno(), offset):
            _answer(function, found[0])
            offset = found[1]
        sys.exit()
    calls: queue.SimpleQueue[list[bytes]] = queue.SimpleQueue()
    threading.Thread(target=_read_calls, args=(requests, calls), daemon=True).start()
    while True:
        _answer(function, calls.get())
        if after_call:
            after_call()


def send_progress(share: float) -> None:
    """In the child, tell the parent how much of the current call is done."""
    send(_replies, ("progress", share))


def _answer(function: Callable[..., object], call: list[bytes]) -> None:
    try:
        reply = "result", function(*decode(call))
    except KilnError as error:
        reply = "error", type(error)(str(error))  # A traceback would keep the call's data alive.
    except OSError as error:
        reply = "error", OSError(*error.args)
    send(_replies, reply)


def _read_calls(requests: IO[bytes], calls: "queue.SimpleQueue[list[bytes]]") -> None:
    try:
        while True:
            calls.put(receive(requests))
    finally:  # The pipe closes when the parent exits.
        os._exit(0)
