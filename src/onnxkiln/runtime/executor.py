"""The part of a session that this package's own front ends use: checked requests, and their runs.

With `load(wait=False)` it also moves from the source model to the prepared one.
"""

import dataclasses
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.merged import METADATA_KEY
from onnxkiln.base.notices import warn
from onnxkiln.base.runner import Request, Runner, Watch
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array
from onnxkiln.base.system import after_fork
from onnxkiln.runtime.packing import MergedSignature, PackingRunner
from onnxkiln.runtime.sharing import Handle
from onnxkiln.targets.manifest import Manifest

if TYPE_CHECKING:
    from onnxkiln.runtime.interim import Pending

_switching = threading.RLock()


class _CheckedEarly(dict[str, Array]):
    """Inputs that were checked before a switch. The prepared model may be stricter."""


class Executor:
    """`with executor.handle as model` keeps the loaded model open."""

    packer: Runner | None  # Closing drops it, so a method reads it before it enters the handle.

    def __init__(self, handle: Handle, threads: int, pending: "Pending | None") -> None:
        """With `pending`, the handle is to the source model, until the prepared one is there."""
        self.threads, self._pending = threads, pending
        self._bind(handle)

    @property
    def manifest(self) -> Manifest:
        return self.handle.manifest

    def close(self) -> None:
        with _switching:
            self.handle.close()
            self.packer = self._pending = None

    def _bind(self, handle: Handle) -> None:
        """Runs take no lock, so this assigns in the reverse of the order in which they read."""
        interface, packer = handle.manifest.interface, None
        signature = Signature(interface.inputs, interface.outputs)
        if METADATA_KEY in interface.metadata:
            signature = MergedSignature(interface.metadata, interface.inputs, interface.outputs)
            with handle as model:
                packer = PackingRunner(model.runner, signature.groups)
        self.interface, self.signature = interface, signature
        self.handle = handle
        self.packer = packer

    def switch_if_due(self) -> None:
        if (pending := self._pending) is not None and pending.is_due():
            self.switch()

    def switch(self) -> None:
        """Move to the prepared model. Runs in progress finish on the first, which is then freed."""
        if (pending := self._pending) is None:
            return
        try:
            handle = pending.open(self.threads)
        except (KilnError, Warning) as error:  # A program may turn warnings into errors.
            self._stay(str(error))
            return
        with _switching:
            if self._pending is None:  # Another thread has switched or closed.
                handle.close()
                return
            self.handle.abandon()
            self._bind(handle)
            self._pending = None

    def _stay(self, why: str) -> None:
        with _switching:
            if self._pending is None:
                return
            manifest, self._pending = self.handle.manifest, None
            report = dataclasses.replace(manifest.report, fallback=why)
            self.handle.manifest = manifest._replace(report=report)
        warn(f"staying on ONNX Runtime, as the model could not be prepared: {why}")

    def rechecked(self, request: Request) -> Request:
        if type(request.inputs) is _CheckedEarly:
            request.inputs = self.signature.check_inputs(request.inputs)
        return request

    def request(
        self,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Array] | None = None,
        watch: Watch | None = None,
        memory_limit: int | None = None,
    ) -> Request:
        """Check the arguments of one run. The request may refer to the caller's arrays."""
        if self._pending is None:
            arrays = self.signature.check_inputs(inputs)
        else:
            self.switch_if_due()
            arrays = _CheckedEarly(self.signature.check_inputs(inputs))
        wanted = None if outputs is None else self.signature.check_outputs(outputs)
        if out is not None:
            out = self.signature.check_buffers(out, inputs, wanted)
        return Request(arrays, wanted, out, watch, memory_limit)

    def run(self, request: Request) -> dict[str, Array]:
        packer = self.packer
        with self.handle as model:
            return (packer or model.runner).run(self.rechecked(request), self.threads)

    def run_many(self, requests: Sequence[Request]) -> list[dict[str, Array] | KilnError]:
        """Answer each request as a run of its own would. One that fails does so alone."""
        packer, refused = self.packer, dict[int, InputError]()
        with self.handle as model:
            for number, request in enumerate(requests):
                try:
                    self.rechecked(request)
                except InputError as error:
                    refused[number] = error
            accepted = [request for number, request in enumerate(requests) if number not in refused]
            runner = packer or model.runner
            answers = iter(runner.run_many(accepted, self.threads) if accepted else ())
        return [refused.get(number) or next(answers) for number in range(len(requests))]


def _reset_lock() -> None:
    global _switching
    _switching = threading.RLock()


after_fork(_reset_lock)
