"""Runs of one session that hand their state on: a decoder's keys and values, an LSTM's memory."""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from onnxkiln.base.errors import InputError, KilnError
from onnxkiln.base.runner import Event, Request, start_watch
from onnxkiln.base.signature import Signature, listed, unknown_name
from onnxkiln.base.specs import LONGEST_AXIS, Array
from onnxkiln.base.state import mismatch
from onnxkiln.base.system import after_fork
from onnxkiln.engine.program import Program
from onnxkiln.engine.stream import NativeStream
from onnxkiln.graph.conventions import usual_pairs
from onnxkiln.runtime.executor import Executor
from onnxkiln.runtime.state import State

Answer = dict[str, Array]

_streams: "weakref.WeakSet[Stream]" = weakref.WeakSet()


class Stream:
    """State that stays inside, from `Session.stream`. Its methods take turns between threads."""

    def __init__(
        self, executor: Executor, pairs: Mapping[str, str] | None, max_rewind: int | None = None
    ) -> None:
        interface, whole = executor.interface, executor.signature
        inputs, outputs = [*whole.inputs.values()], interface.outputs
        if pairs is None:
            pairs = usual_pairs(inputs, outputs, interface.state.appends)
            if not pairs:
                raise InputError(
                    f"no output looks like the next value of an input. The model takes "
                    f"{listed(whole.inputs)} and gives {listed(whole.outputs)}: name the pairs "
                    "with state={output: input}"
                )
        self._pairs = _checked_pairs(pairs, whole)
        self._executor = executor
        self._names = frozenset(self._pairs.values())
        self._specs = [spec for spec in inputs if spec.name in self._names]
        self._signature = Signature(
            [spec for spec in inputs if spec.name not in self._names],
            [spec for spec in outputs if spec.name not in self._pairs],
        )
        native = _native_stream(executor, self._pairs)
        if max_rewind is not None:
            max_rewind = _positions(max_rewind, "max_rewind")
            if native:
                native.limit_rewind(max_rewind)
        self._state: State | None = State(whole, self._pairs, interface.state, native)
        self._turn = threading.RLock()
        _streams.add(self)

    @property
    def length(self) -> int:
        """How many positions the key-value caches have taken. It is 0 for a model that has none."""
        return self._open().length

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
        """Take one step, as `Session.run` does but with the state in neither dict.

        A step that raises leaves the state as it was.
        """
        request = self._request(inputs, outputs, out)
        if timeout is not None or cancel is not None or progress is not None:
            request.watch = start_watch("the run", timeout, cancel, progress)
        with self._turn:
            (answer,) = step_together([Step(self, request)])
        if isinstance(answer, KilnError):
            raise answer
        if progress is not None:
            progress(1.0)
        return answer

    def rewind(self, n: int) -> None:
        """Forget the last `n` positions of the key-value caches."""
        count = _positions(n, "rewind")
        with self._turn:
            self._open().rewind(count)

    def fork(self) -> Self:
        """Return another stream that goes on from a copy of this state."""
        return self._fork(None, 0)

    __copy__ = fork

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Start again: from `state`, as `state()` gives it, and from nothing for the rest."""
        values: Answer = {}
        if state is not None:
            if not isinstance(state, Mapping):
                raise InputError(f"state must be a dict of input name to array, not {state!r:.60}")
            specs = [spec for spec in self._specs if spec.name in state]
            if strays := [name for name in state if name not in self._names]:
                raise InputError(unknown_name("state", strays[0], self._pairs.values()))
            values = Signature(specs, ()).check_inputs(state)
        with self._turn:
            self._open().reset({name: value.copy() for name, value in values.items()})

    def state(self) -> dict[str, Array]:
        """Return a copy of the state, by the names of its inputs. Before a step there is none."""
        with self._turn:
            arrays = self._open().arrays()
            return {
                spec.name: np.array(arrays[spec.name], spec.dtype, order="C")
                for spec in self._specs
                if spec.name in arrays
            }

    def close(self) -> None:
        """Free the state. The session stays open."""
        with self._turn:
            self._state = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fork(self, length: int | None, room: int, spare: State | None = None) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        with self._turn:
            state = self._open()
            without = 0 if length is None else max(state.length - length, 0)
            other._state = state.fork(without, room, spare)
        other._turn = threading.RLock()
        _streams.add(other)
        return other

    def _open(self) -> State:
        if self._state is None:
            raise KilnError("the stream is closed")
        return self._state

    def _request(
        self,
        inputs: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        out: Mapping[str, Array] | None = None,
    ) -> Request:
        if isinstance(inputs, Mapping) and not self._names.isdisjoint(inputs):
            raise InputError(
                f"{listed(self._names.intersection(inputs))} is state, which the stream feeds "
                "itself. Give a first value to reset()"
            )
        signature = self._signature
        arrays = signature.check_inputs(inputs)
        wanted = tuple(signature.outputs) if outputs is None else signature.check_outputs(outputs)
        if out is not None:
            out = signature.check_buffers(out, inputs, wanted)
        return Request(arrays, wanted, out)


def reserve(stream: Stream, positions: int) -> None:
    """When the stream's caches next grow, make room for this many positions."""
    stream._open().room = positions


def has_room_for(stream: Stream, positions: int) -> bool:
    """False if the KV caches must move to a larger block before they hold so many positions."""
    return stream._open().has_room_for(positions)


def prefault(stream: Stream, positions: int, nbytes: int) -> bool:
    """If they must, touch a few more pages of such a block of `nbytes`. True once all are done."""
    return stream._open().prefault(positions, nbytes)


def can_rewind(stream: Stream) -> bool:
    return not stream._open().irreversible


def earliest_length(stream: Stream) -> int:
    """How far back the stream can rewind."""
    return stream._open().earliest_length


def state_bytes(stream: Stream) -> int:
    """The memory that the stream holds, with the room that its KV caches have not used yet."""
    return stream._open().nbytes


def fork_prefix(stream: Stream, length: int, capacity: int, spare: Stream) -> Stream:
    """A copy of the first `length` positions with room for `capacity`, in the memory of `spare`."""
    memory, spare._state = spare._open(), None
    return stream._fork(length, capacity, memory)


def checkpoint(stream: Stream) -> State:
    """What `restore` needs to undo the stream's next step, however far that step gets."""
    return stream._open().checkpoint()


def restore(stream: Stream, state: State) -> None:
    stream._state = state.checkpoint()


class Step(NamedTuple):
    """An output with a row for each new position may come with only its last `rows`."""

    stream: Stream
    request: Request
    rows: int = LONGEST_AXIS


def step_together(steps: Sequence[Step]) -> list[Answer | KilnError]:
    """Take one step in each of several streams of one session, in lockstep.

    One that fails does so alone. Nothing else may use the streams meanwhile.
    """
    executor, answers = steps[0].stream._executor, dict[int, Answer | KilnError]()
    # What the in-place entry point refuses goes to the ordinary one, which runs it or says why not.
    for may_append in (True, False):
        requests = {}
        for number, (stream, request, rows) in enumerate(steps):
            try:
                if number not in answers:
                    requests[number] = stream._open().request(request, rows, may_append=may_append)
            except InputError as error:
                answers[number] = error
        results = _run_all(executor, [*requests.values()])
        for (number, request), result in zip(requests.items(), results, strict=True):
            state = steps[number].stream._open()
            if not isinstance(result, KilnError):
                answers[number] = state.commit(request, result)
            elif not (request.in_place and isinstance(result, InputError)) or state.has_lost_inputs:
                answers[number] = result
        if len(answers) == len(steps):
            break
    return [answers[number] for number in range(len(steps))]


def _run_all(executor: Executor, requests: Sequence[Request]) -> Sequence[Answer | KilnError]:
    if len(requests) > 1:
        return executor.run_many(requests)
    try:
        return [executor.run(request) for request in requests]
    except KilnError as error:
        return [error]


def _native_stream(executor: Executor, pairs: Mapping[str, str]) -> NativeStream | None:
    if executor.packer:
        return None
    with executor.handle as model:
        program, interface = model.target_runner, model.manifest.interface
        if not isinstance(program, Program):
            return None
        specs = interface.inputs, interface.outputs
        return program.open_stream(*specs, pairs, interface.state, interface.in_place)


def _positions(count: object, taker: str) -> int:
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
        raise InputError(f"{taker} takes a number of positions, 0 or more, not {count!r}")
    return int(count)


def _checked_pairs(pairs: Mapping[str, str], signature: Signature) -> dict[str, str]:
    if not isinstance(pairs, Mapping):
        raise InputError(f"state must be a dict of output name to input name, not {pairs!r}")
    fed: set[str] = set()
    for output, name in pairs.items():
        if output not in signature.outputs:
            raise InputError(unknown_name("output", output, signature.outputs))
        if not isinstance(name, str) or name not in signature.inputs:
            raise InputError(unknown_name("input", name, signature.inputs))
        if name in fed:
            raise InputError(f'two outputs cannot both feed input "{name}"')
        if cause := mismatch(signature.outputs[output], signature.inputs[name]):
            raise InputError(f"a state cannot be fed back: {cause}")
        fed.add(name)
    return dict(pairs)


def _reset_locks() -> None:
    """A thread that was taking a step is not in the child, where that step never happened."""
    for stream in list(_streams):
        stream._turn = threading.RLock()


after_fork(_reset_locks)
