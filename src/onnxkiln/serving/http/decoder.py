"""Decodes large requests in child processes.

A JSON parser holds the GIL until it is done, which can take many seconds, so a thread would stop
the event loop too. Run as a program, this module is such a child. Parent and child exchange
pickles, each preceded by its length.
"""

import asyncio
import gc
import pickle
import signal
import struct
import sys
from asyncio.subprocess import PIPE, Process
from contextlib import suppress
from http import HTTPStatus

from onnxkiln.base.errors import KilnError
from onnxkiln.base.signature import Signature
from onnxkiln.base.system import return_freed_memory
from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.messages import Inference, read_inference

_LENGTH = struct.Struct("Q")
_CHILDREN = 2
_PIECE_BYTES = 1 << 20


class JsonDecoderPool:
    """Children start when first needed. One whose request is cancelled is killed."""

    def __init__(self) -> None:
        self._idle: list[Process] = []
        self._slots = asyncio.Semaphore(_CHILDREN)

    async def decode(self, body: bytes, json_length: str | None, signature: Signature) -> Inference:
        specs = [*signature.inputs.values()], [*signature.outputs.values()]
        async with self._slots:
            child = await self._take()
            try:
                result = await _exchange(child, pickle.dumps((len(body), json_length, specs)), body)
            except BaseException as error:
                await _kill(child)
                if isinstance(error, EOFError | ConnectionError):
                    raise HTTPError(
                        "the process that decodes this request died, perhaps for lack of memory. "
                        "Send large tensors as binary data",
                        HTTPStatus.INTERNAL_SERVER_ERROR,
                    ) from None
                raise
            self._idle.append(child)
        if isinstance(result, KilnError):
            raise result
        return result

    async def close(self) -> None:
        while self._idle:
            await _kill(self._idle.pop())

    async def _take(self) -> Process:
        while self._idle:
            if (child := self._idle.pop()).returncode is None:
                return child
        return await asyncio.create_subprocess_exec(
            sys.executable, "-P", "-m", __name__, stdin=PIPE, stdout=PIPE, limit=_PIECE_BYTES
        )


async def _exchange(child: Process, head: bytes, body: bytes) -> Inference | KilnError:
    assert child.stdin and child.stdout
    child.stdin.write(_LENGTH.pack(len(head)) + head)
    for start in range(0, len(body), _PIECE_BYTES):
        child.stdin.write(body[start : start + _PIECE_BYTES])
        await child.stdin.drain()

    # The arrays come as buffers of their own, so that no step copies all of them at once.
    (count,) = _LENGTH.unpack(await child.stdout.readexactly(_LENGTH.size))
    blocks = []
    for _ in range(count):
        (size,) = _LENGTH.unpack(await child.stdout.readexactly(_LENGTH.size))
        block = bytearray()
        while len(block) < size:
            block += await child.stdout.readexactly(min(size - len(block), _PIECE_BYTES))
        blocks.append(block)
    result: Inference | KilnError = pickle.loads(blocks[0], buffers=blocks[1:])
    return result


async def _kill(child: Process) -> None:
    with suppress(ProcessLookupError):
        child.kill()
    await child.communicate()


def _answer(head: bytes) -> None:
    size, json_length, specs = pickle.loads(head)
    result: Inference | KilnError
    try:
        result = read_inference(sys.stdin.buffer.read(size), json_length, Signature(*specs))
    except KilnError as error:
        result = type(error)(str(error))  # Its traceback would keep the parsed document alive.
    buffers: list[pickle.PickleBuffer] = []
    first = pickle.dumps(result, protocol=5, buffer_callback=buffers.append)
    blocks = [memoryview(first), *(buffer.raw() for buffer in buffers)]
    sys.stdout.buffer.write(_LENGTH.pack(len(blocks)))
    for block in blocks:
        sys.stdout.buffer.writelines([_LENGTH.pack(len(block)), block])
    sys.stdout.buffer.flush()


def _main() -> None:
    gc.disable()  # JSON makes no cycles, and collecting millions of lists takes most of the time.
    for number in (signal.SIGINT, signal.SIGTERM):  # The server finishes its requests first.
        signal.signal(number, signal.SIG_IGN)
    with suppress(BrokenPipeError):
        while length := sys.stdin.buffer.read(_LENGTH.size):
            _answer(sys.stdin.buffer.read(*_LENGTH.unpack(length)))
            return_freed_memory()


if __name__ == "__main__":
    _main()
