"""A loaded model, as its user holds it. Every method works on every target."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from onnxkiln.base.errors import ModelError
from onnxkiln.base.merged import stack_inputs
from onnxkiln.base.options import Options, checked_count
from onnxkiln.base.report import Report
from onnxkiln.base.runner import Event, Watch, start_watch
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.runtime.executor import Executor
from onnxkiln.runtime.lookup.origin import Origin, paths_of
from onnxkiln.runtime.lookup.source import Source
from onnxkiln.runtime.opening import open_if_prepared, open_model
from onnxkiln.runtime.sharing import Handle
from onnxkiln.store.cache import Cache

if TYPE_CHECKING:
    from onnxkiln.runtime.columns import Table
    from onnxkiln.runtime.interim import Pending
    from onnxkiln.runtime.profile import Profile
    from onnxkiln.runtime.stream import Stream
    from onnxkiln.runtime.trace import TracedNode


class Recipe(NamedTuple):
    """How a session was loaded. Unpickling the session loads it again in the same way."""

    address: str | None  # An absolute path or an hf:// address. Otherwise the model is pickled.
    digest: str
    options: Options
    cache_dir: Path | None
    may_prepare: bool
    wait: bool


class Session:
    """A handle to a loaded model, from `onnxkiln.load`. Safe from many threads and after a fork."""

    def __init__(
        self,
        handle: Handle,
        threads: int,
        recipe: Recipe | None = None,
        pending: "Pending | None" = None,
    ) -> None:
        self._executor, self._recipe = Executor(handle, threads, pending), recipe

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each input. Merged inputs go by their original names."""
        return tuple(self._executor.signature.inputs.values())

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, dtype and shape of each output."""
        return self._executor.interface.outputs

    @property
    def metadata(self) -> Mapping[str, str]:
        """The model's own metadata."""
        return dict(self._executor.interface.metadata)

    @property
    def target(self) -> str:
        """What runs the model: "native", "ort" or "webgpu"."""
        return self.report.target

    @property
    def report(self) -> Report:
        """The rewrites made and declined, the check, and any fallback."""
        self._executor.switch_if_due()
        return self._executor.manifest.report

    @property
    def threads(self) -> int:
        """The most threads that one run of this session may use."""
        return self._executor.threads

    @threads.setter
    def threads(self, count: int) -> None:
        self._executor.threads = checked_count("threads", count)

    def run(
        self,
        inputs: "Mapping[str, Any] | Table",
        outputs: Iterable[str] | None = None,
        *,
        out: Mapping[str, Array] | None = None,
        timeout: float | None = None,
        cancel: Event | None = None,
        progress: Callable[[float], object] | None = None,
    ) -> dict[str, Array]:
        """Return the outputs by name, in the model's order or in the order of `outputs`.

        `inputs` are arrays by name, or a pandas, Polars or Arrow table. A table's columns go to the
        inputs of the same name or, in order, to the model's only input.

        `out` names arrays to write outputs into. The run raises Cancelled, between two kernels,
        once `timeout` seconds have passed or `cancel` is set. `progress` is called with the share
        that is done, which ends at 1.0.
        """
        if type(inputs) is not dict:
            from onnxkiln.runtime.columns import inputs_if_table

            inputs = inputs_if_table(inputs, self.inputs)
        request = self._executor.request(inputs, outputs, out)
        if timeout is not None or cancel is not None or progress is not None:
            request.watch = start_watch("the run", timeout, cancel, progress)
        answer = self._executor.run(request)
        if progress is not None:
            progress(1.0)
        return answer

    def stream(
        self, state: Mapping[str, str] | None = None, *, max_rewind: int | None = None
    ) -> "Stream":
        """Start a series of runs in which some outputs become the next run's inputs.

        `state` maps each such output to its input. None finds the usual pairs: key-value caches,
        and names such as "h_out" and "h_in" or "stateN" and "state".

        With `max_rewind`, caches that have a sliding window stop growing: they keep only what is
        needed to take back the last step and that many more positions.
        """
        from onnxkiln.runtime.stream import Stream

        self._executor.switch()  # Only preparing finds out how the state grows.
        with self._executor.handle:
            return Stream(self._executor, state, max_rewind)

    def profile(self, inputs: Mapping[str, Any], runs: int = 10) -> "Profile":
        """Time every kernel over several runs."""
        from onnxkiln.runtime.profile import summarize

        executor = self._executor
        runs, request, packer = (
            checked_count("runs", runs),
            executor.request(inputs),
            executor.packer,
        )
        with executor.handle as model:
            runner = packer or model.runner
            runner.run(executor.rechecked(request), self.threads)  # This one pays for page faults.
            timed = [runner.profile(request, self.threads) for _ in range(runs)]
        return summarize(self.target, timed, model_paths(self))

    def trace(self, inputs: Mapping[str, Any]) -> Iterator["TracedNode"]:
        """Yield each node of the source model with the tensors that it read and wrote."""
        from onnxkiln.runtime.trace import trace

        arrays = stack_inputs(
            self._executor.interface.metadata, self._executor.request(inputs).inputs
        )
        with self._executor.handle as model, model.source() as path:
            target = "auto" if self.report.delegated else self.target
            cache = Cache(self._recipe.cache_dir if self._recipe else None)
            nodes = trace(path, arrays, model.options, target, self.threads, cache)
        return iter(nodes)

    def constant(self, name: str) -> Array:
        """Return a copy of a weight, as the source model holds it."""
        from onnxkiln.runtime.trace import read_constant

        with self._executor.handle as model, model.source() as path:
            return read_constant(path, name)

    def close(self) -> None:
        """Let go of the model. Runs in progress finish, and closing again does nothing."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle what loads the model again: its path or else its bytes, and the options."""
        assert self._recipe is not None  # Users get sessions only from `load`.
        with self._executor.handle as model:
            source = self._recipe.address or model.prepared.source()
            return _load_again, (self._recipe, source, self._executor.threads)

    def __repr__(self) -> str:
        state = "closed" if self._executor.handle.closed else f"on {self.target}"
        return f"<Session {state}: {len(self.inputs)} inputs, {len(self.outputs)} outputs>"


def open_session(recipe: Recipe, origin: Origin, threads: int, watch: Watch) -> Session:
    if recipe.may_prepare and not recipe.wait:
        if handle := open_if_prepared(origin, threads):
            return Session(handle, threads, recipe)
        from onnxkiln.runtime.interim import open_interim

        if interim := open_interim(origin, threads):
            return Session(interim[0], threads, recipe, pending=interim[1])
    handle = open_model(origin, threads, watch, may_prepare=recipe.may_prepare)
    return Session(handle, threads, recipe)


def _load_again(recipe: Recipe, model: str | Source, threads: int) -> Session:
    origin = Origin(model, recipe.options, Cache(recipe.cache_dir), threads)
    if recipe.address and origin.digest != recipe.digest:
        raise ModelError(f"{recipe.address} has changed since its session was loaded")
    return open_session(recipe, origin, threads, lambda _: None)


def executor_of(session: Session) -> Executor:
    """For this package's own use."""
    return session._executor


def model_paths(session: Session) -> tuple[Path, ...]:
    """The files that a session was loaded from, as they are on the disk at present."""
    recipe = session._recipe
    if recipe is None or recipe.address is None:
        return ()
    try:
        return paths_of(recipe.address, Cache(recipe.cache_dir))
    except ModelError:  # Some of them are gone.
        return (Path(recipe.address),)
