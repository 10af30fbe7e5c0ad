"""A loaded model, as its user holds it. Every method works on every target."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Self

from onnxkiln.base.errors import KilnError
from onnxkiln.base.merged import METADATA_KEY, MergedSignature, PackingRunner, stack_inputs
from onnxkiln.base.options import checked_count
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Event, Request, Runner, Watch, start_watch
from onnxkiln.base.signature import Signature
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.runtime.sharing import Handle, LoadedModel
from onnxkiln.targets.manifest import Manifest

if TYPE_CHECKING:
    from onnxkiln.runtime.profile import Profile
    from onnxkiln.runtime.stream import Stream
    from onnxkiln.runtime.trace import TracedNode


class Session:
    """A handle to a loaded model, from `onnxkiln.load`. Safe from many threads and after a fork."""

    def __init__(self, handle: Handle, threads: int) -> None:
        self._handle = handle
        self._threads = threads
        self._interface = interface = handle.manifest.interface
        self._rows_dependent = interface.rows_dependent
        self._signature = Signature(interface.inputs, interface.outputs)
        # Closing drops this, so a method reads it before it enters the handle.
        self._packer: Runner | None = None
        if METADATA_KEY in interface.metadata:
            merged = MergedSignature(interface.metadata, interface.inputs, interface.outputs)
            with handle as model:
                self._signature, self._packer = merged, PackingRunner(model.runner, merged.groups)
        self._inputs = tuple(self._signature.inputs.values())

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
        return self._handle.manifest.report.target

    @property
    def report(self) -> Report:
        """The rewrites made and declined, the check, and any fallback."""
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

        with self._handle:
            return Stream(self, state)

    def profile(self, inputs: Mapping[str, Any], runs: int = 10) -> "Profile":
        """Time every kernel over several runs."""
        from onnxkiln.runtime.profile import summarize

        runs, request, packer = checked_count("runs", runs), self._request(inputs), self._packer
        with self._handle as model:
            runner = packer or model.runner
            runner.run(request, self._threads)  # The first run also pays for page faults.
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
        self._handle.close()
        self._packer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self._handle.closed else f"on {self.target}"
        return f"<Session {state}: {len(self.inputs)} inputs, {len(self.outputs)} outputs>"

    def _request(
        self,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Array] | None = None,
        watch: Watch | None = None,
        memory_limit: int | None = None,
    ) -> Request:
        """Check the arguments of one run. The request may refer to the caller's arrays."""
        arrays = self._signature.check_inputs(inputs)
        wanted = None if outputs is None else self._signature.check_outputs(outputs)
        if out is not None:
            out = self._signature.check_buffers(out, inputs, wanted)
        return Request(arrays, wanted, out, watch, memory_limit)

    def _run(self, request: Request) -> dict[str, Array]:
        packer = self._packer
        with self._handle as model:
            return (packer or model.runner).run(request, self._threads)

    def _run_many(self, requests: Sequence[Request]) -> list[dict[str, Array] | KilnError]:
        """Answer each request as a run of its own would. One that fails does so alone."""
        packer = self._packer
        with self._handle as model:
            return (packer or model.runner).run_many(requests, self._threads)


def manifest_of(session: Session) -> Manifest:
    """For this package's own use: what preparing recorded about the session's model."""
    return session._handle.manifest


def loaded_model(session: Session) -> AbstractContextManager[LoadedModel]:
    """For this package's own use: the model behind a session, kept open for a `with` block."""
    return session._handle
