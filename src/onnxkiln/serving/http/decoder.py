"""Decodes large JSON requests in child processes. Run as a program, this module is such a child.

A JSON parser holds the GIL until it is done, which can take many seconds. So parsing on a thread
would stop the event loop too.
"""

import asyncio
import gc
import pickle
import signal
from collections.abc import Sequence
from http import HTTPStatus

from onnxkiln.base.child.parent import Child, Died
from onnxkiln.base.child.protocol import serve
from onnxkiln.base.errors import KilnError
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import TensorSpec
from onnxkiln.base.system import return_freed_memory
from onnxkiln.serving.http.errors import HTTPError
from onnxkiln.serving.http.messages import Inference, read_inference

_CHILDREN = 2


class JsonDecoderPool:
    """Children start when first needed. A child whose request is cancelled is killed."""

    def __init__(self) -> None:
        self._idle: list[Child] = []
        self._slots = asyncio.Semaphore(_CHILDREN)

    async def decode(self, body: bytes, json_length: str | None, signature: Signature) -> Inference:
        specs = [*signature.inputs.values()], [*signature.outputs.values()]
        async with self._slots:
            child = self._take()
            try:
                inference: Inference = await asyncio.to_thread(
                    child.call, pickle.PickleBuffer(body), json_length, *specs
                )
            except Died:
                child.close()
                raise HTTPError(
                    "the process that decodes this request died, perhaps for lack of memory. "
                    "Send large tensors as binary data",
                    HTTPStatus.INTERNAL_SERVER_ERROR,
                ) from None
            except KilnError:  # The request was at fault, and the child can take another.
                self._idle.append(child)
                raise
            except BaseException:
                await asyncio.to_thread(child.close)
                raise
            self._idle.append(child)
        return inference

    async def close(self) -> None:
        while self._idle:
            await asyncio.to_thread(self._idle.pop().close)

    def _take(self) -> Child:
        while self._idle:
            if (child := self._idle.pop()).is_alive:
                return child
            child.close()
        return Child(__name__, log_in=None)


def _decode(
    body: bytes,
    json_length: str | None,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
) -> Inference:
    return read_inference(body, json_length, Signature(inputs, outputs))


if __name__ == "__main__":
    gc.disable()  # JSON makes no cycles, and collecting millions of lists takes most of the time.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # The server finishes its requests first.
    serve(_decode, after_call=return_freed_memory)
