"""A loaded model, as its user holds it. Every method works on every target."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

from onnxkiln.base.errors import KilnError
from onnxkiln.base.merged import METADATA_KEY, MergedSignature, PackingRunner, stack_inputs
from onnxkiln.base.notices import warn
from onnxkiln.base.options import checked_count
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Event, Request, Runner, Watch, start_watch
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.base.system import after_fork
from onnxkiln.runtime.sharing import Handle, LoadedModel
from onnxkiln.targets.manifest import Manifest

if TYPE_CHECKING:
    from onnxkiln.runtime.interim import Pending
    from onnxkiln.runtime.loading import Recipe
    from onnxkiln.runtime.profile import Profile
    from onnxkiln.runtime.stream import Stream
    from onnxkiln.runtime.trace import TracedNode


_switching = threading.RLock()


class _CheckedEarly(dict[str, Array]):
    """Inputs that were checked before a switch. The prepared model may be stricter."""


class Session:
    """A handle to a loaded model, from `onnxkiln.load`. Safe from many threads and after a fork."""

    _packer: Runner | None  # Closing drops it, so a method reads it before it enters the handle.

    def __init__(
        self,
        handle: Handle,
        threads: int,
        recipe: "Recipe | None" = None,
        pending: "Pending | None" = None,
    ) -> None:
        """With `pending`, the handle is to the source model, until the prepared one is there."""
        self._threads, self._recipe, self._pending = threads, recipe, pending
        self._bind(handle)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input. Merged inputs go by their original names."""
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output."""
        return self._interface.outputs

    @property
    def metadata(self) -> Mapping[str, str]:
        """The model's own metadata."""
        return dict(self._interface.metadata)

    @property
    def target(self) -> str:
        """What runs the model: "native", "ort" or "webgpu"."""
        return self.report.target

    @property
    def report(self) -> Report:
        """The rewrites made and declined, the check, and any fallback."""
        self._switch_if_due()
        return self._handle.manifest.report

    @property
    def threads(self) -> int:
        """The most threads that one run of this session may use."""
        return self._threads

    @threads.setter
    def threads(self, count: int) -> None:
        self._threads = checked_count("threads", count)

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        *,
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        cancel: Event | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> dict[str, Array]:
        """Return the outputs by name, in the model's order or in the order of `outputs`.

        `out` names arrays to write outputs into. The run raises Cancelled, between two kernels,
        once `timeout` seconds have passed or `cancel` is set. `progress` is called with the share
        that is done, which ends at 1.0.
        """
        request = self._request(inputs, outputs, out)
        if timeout is not None or cancel is not None or progress is not None:
            request.watch = start_watch("the run", timeout, cancel, progress)
        answer = self._run(request)
        if progress is not None:
            progress(1.0)
        return answer

    def stream(self, state: Mapping[str, str] | None = None) -> "Stream":
        """Start a series of runs in which some outputs become the next run's inputs.

        `state` maps each such output to its input. None finds the usual pairs: key-value caches,
        and names such as "h_out" and "h_in" or "stateN" and "state".
        """
        from onnxkiln.runtime.stream import Stream

        self._switch()  # Only preparing finds out how the state grows.
        with self._handle:
            return Stream(self, state)

    def profile(self, inputs: Mapping[str, Any], runs: int = 10) -> "Profile":
        """Time every kernel over several runs."""
        from onnxkiln.runtime.profile import summarize

        runs, request, packer = checked_count("runs", runs), self._request(inputs), self._packer
        with self._handle as model:
            runner = packer or model.runner
            runner.run(self._rechecked(request), self._threads)  # This one pays for page faults.
            timed = [runner.profile(request, self._threads) for _ in range(runs)]
        return summarize(self.target, timed)

    def trace(self, inputs: Mapping[str, Any]) -> Iterator["TracedNode"]:
        """Yield each node of the source model with the tensors that it read and wrote."""
        from onnxkiln.runtime.trace import trace

        arrays = stack_inputs(self._interface.metadata, self._request(inputs).inputs)
        with self._handle as model, model.source() as path:
            nodes = trace(path, arrays, model.options, self.target, self._threads)
        return iter(nodes)

    def constant(self, name: str) -> Array:
        """Return a copy of a weight, as the source model holds it."""
        from onnxkiln.runtime.trace import read_constant

        with self._handle as model, model.source() as path:
            return read_constant(path, name)

    def close(self) -> None:
        """Let go of the model. Runs in progress finish, and closing again does nothing."""
        with _switching:
            self._handle.close()
            self._packer = self._pending = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle what loads the model again: its path or else its bytes, and the options."""
        assert self._recipe is not None  # Users get sessions only from `load`.
        with self._handle as model:
            return self._recipe, (self._recipe.address or model.prepared.source(), self._threads)

    def __repr__(self) -> str:
        state = "closed" if self._handle.closed else f"on {self.target}"
        return f"<Session {state}: {len(self.inputs)} inputs, {len(self.outputs)} outputs>"

    def _bind(self, handle: Handle) -> None:
        """Runs take no lock. They read the packer, the handle and the signature, in that order."""
        interface, packer = handle.manifest.interface, None
        signature = Signature(interface.inputs, interface.outputs)
        if METADATA_KEY in interface.metadata:
            signature = MergedSignature(interface.metadata, interface.inputs, interface.outputs)
            with handle as model:
                packer = PackingRunner(model.runner, signature.groups)
        self._interface, self._rows_dependent = interface, interface.rows_dependent
        self._signature, self._inputs = signature, tuple(signature.inputs.values())
        self._handle = handle
        self._packer = packer

    def _switch_if_due(self) -> None:
        if (pending := self._pending) is not None and pending.is_due():
            self._switch()

    def _switch(self) -> None:
        """Move to the prepared model. Runs in progress finish on the first, which is then freed."""
        if (pending := self._pending) is None:
            return
        try:
            handle = pending.open(self._threads)
        except (KilnError, Warning) as error:  # A program may turn warnings into errors.
            self._stay(str(error))
            return
        with _switching:
            if self._pending is None:  # Another thread has switched or closed.
                handle.close()
                return
            self._handle.abandon()
            self._bind(handle)
            self._pending = None

    def _stay(self, why: str) -> None:
        with _switching:
            if self._pending is None:
                return
            manifest, self._pending = self._handle.manifest, None
            report = dataclasses.replace(manifest.report, fallback=why)
            self._handle.manifest = manifest._replace(report=report)
        warn(f"staying on ONNX Runtime, as the model could not be prepared: {why}")

    def _rechecked(self, request: Request) -> Request:
        if type(request.inputs) is _CheckedEarly:
            request.inputs = self._signature.check_inputs(request.inputs)
        return request

    def _request(
        self,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Array] | None = None,
        watch: Watch | None = None,
        memory_limit: int | None = None,
    ) -> Request:
        """Check the arguments of one run. The request may refer to the caller's arrays."""
        if self._pending is None:
            arrays = self._signature.check_inputs(inputs)
        else:
            self._switch_if_due()
            arrays = _CheckedEarly(self._signature.check_inputs(inputs))
        wanted = None if outputs is None else self._signature.check_outputs(outputs)
        if out is not None:
            out = self._signature.check_buffers(out, inputs, wanted)
        return Request(arrays, wanted, out, watch, memory_limit)

    def _run(self, request: Request) -> dict[str, Array]:
        packer = self._packer
        with self._handle as model:
            return (packer or model.runner).run(self._rechecked(request), self._threads)

    def _run_many(self, requests: Sequence[Request]) -> list[dict[str, Array] | KilnError]:
        """Answer each request as a run of its own would. One that fails does so alone."""
        packer = self._packer
        with self._handle as model:
            return (packer or model.runner).run_many(
                [*map(self._rechecked, requests)], self._threads
            )


def manifest_of(session: Session) -> Manifest:
    """For this package's own use: what preparing recorded about the session's model."""
    return session._handle.manifest


def loaded_model(session: Session) -> AbstractContextManager[LoadedModel]:
    """For this package's own use: the model behind a session, kept open for a `with` block."""
    return session._handle


def _reset_lock() -> None:
    global _switching
    _switching = threading.RLock()


after_fork(_reset_lock)
