"""A decoder's sessions, and what each of their inputs is for."""

import bisect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxkiln.base.decoder import DecoderSpec, InputRole, step_input
from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.runner import Request, Watch
from onnxkiln.base.signature import Signature, listed
from onnxkiln.base.specs import LONGEST_AXIS, Array, TensorSpec
from onnxkiln.base.state import SlidingWindow, first_shape
from onnxkiln.graph.conventions import role_named, usual_pairs
from onnxkiln.runtime.session import Session, executor_of
from onnxkiln.runtime.stream import Stream, can_rewind

_ENCODED, _ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"
# How far back a cache with a sliding window can go. A call that must go further needs a snapshot.
_MAX_REWIND = 256
_ROUNDING_ROWS = 48  # The runtime rounds the rows of such a cache up, and adds a header.


class Decoder:
    """`earlier` are the outputs of the models that run before this one, which it may take.

    `usual_names` maps the names of inputs to the usual ones, as far as a config declares them.
    """

    def __init__(
        self,
        session: Session,
        label: str,
        earlier: Sequence[TensorSpec],
        usual_names: Mapping[str, str],
    ) -> None:
        self.session = session
        described = executor_of(session).interface.decoder
        self.spec = described or DecoderSpec(roles={}, logits=None, vocabulary=None, state={})
        self.pairs = self.spec.state
        rest = [spec for spec in session.inputs if spec.name not in self.pairs.values()]
        # The earlier output that gives a state its first value, or an input its constant value.
        sources = {name: output for output, name in usual_pairs(session.inputs, earlier).items()}
        sources |= {spec.name: spec.name for spec in earlier}
        self._states = {name: sources[name] for name in self.pairs.values() if name in sources}
        self._constants = {spec: sources[spec.name] for spec in rest if spec.name in sources}
        declared = {name: role for name, x in usual_names.items() if (role := role_named(x))}
        fed = [each for each in rest if each not in self._constants]
        self._fed = _roles_of(fed, {**self.spec.roles, **declared}, label)

        logits = next((each for each in session.outputs if each.name == self.spec.logits), None)
        if logits is None:
            names = listed([each.name for each in session.outputs if each.name not in self.pairs])
            raise ModelError(
                f"{label} gives no logits, only {names}. Export it for text generation."
            )
        self.logits = logits.name
        size = logits.shape[-1] if logits.shape else None
        self.vocabulary = size if isinstance(size, int) else None
        with self.stream() as stream:
            self.can_rewind = can_rewind(stream)
        in_place = executor_of(session).interface.in_place
        self._window = in_place.window if in_place else None
        self._sizes = _state_sizes(session, self.pairs, self._window)
        self._window_rows = LONGEST_AXIS
        if self._window and self.spec.takes_chunks and self.spec.longest_chunked == LONGEST_AXIS:
            longest_step = max(self.spec.length_limits, default=0)  # Beyond the usual one.
            self._window_rows = self._window.room + _MAX_REWIND + longest_step + _ROUNDING_ROWS

    @property
    def can_speculate(self) -> bool:
        return self.spec.is_cut_invariant and self.can_rewind

    @property
    def needs_snapshots(self) -> bool:
        """Whether a state may lose a position that a later call would go on from."""
        return not self.can_rewind or self._window is not None

    def is_losing(self, position: int, fed: int) -> bool:
        """Whether a state of `fed` tokens may not get back to `position` after another step."""
        if self.can_rewind and self._window:
            return fed > max(position, self._window.size) + _MAX_REWIND
        return fed >= position

    def stream(self) -> Stream:
        return self.session.stream(self.pairs, max_rewind=_MAX_REWIND)

    def state_bytes(self, positions: int) -> int:
        fixed, growing, windowed = self._sizes
        return fixed + positions * growing + min(positions, self._window_rows) * windowed

    def positions_within(self, memory: int) -> int:
        """The longest text whose state fits in this many bytes."""
        if memory <= self._sizes.fixed:
            return 0
        return bisect.bisect_right(range(1, LONGEST_AXIS + 1), memory, key=self.state_bytes)

    def first_state(self, earlier: Mapping[str, Array]) -> dict[str, Array]:
        return {name: earlier[source] for name, source in self._states.items()}

    def constants(self, earlier: Mapping[str, Array]) -> dict[str, Array]:
        values = {
            spec.name: earlier[source].astype(spec.dtype, copy=False)
            for spec, source in self._constants.items()
        }
        return Signature([*self._constants], ()).check_inputs(values)

    def inputs(self, new: Sequence[int], past: int, rows: int = 1) -> dict[str, Array]:
        tokens, fed = np.array([new]), self._fed.items()
        return {spec.name: step_input(spec, role, tokens, past, rows) for spec, role in fed}


class _StateSizes(NamedTuple):
    """In bytes: the fixed part, and a position of the caches without and with a sliding window."""

    fixed: int
    growing: int
    windowed: int


def _state_sizes(
    session: Session, pairs: Mapping[str, str], window: SlidingWindow | None
) -> _StateSizes:
    interface = executor_of(session).interface
    specs = {spec.name: spec for spec in (*interface.outputs, *interface.inputs)}
    stored = interface.in_place.dtypes if interface.in_place else {}
    fixed = growing = windowed = 0
    for output, name in pairs.items():
        if specs[name].shape is None or output in interface.state.placeholders:
            continue
        shape = first_shape(specs[name], specs[output], interface.state, {}, batch=1)
        size = (
            math.prod(filter(None, shape)) * np.dtype(stored.get(name, specs[name].dtype)).itemsize
        )
        if window and name in window.axes:
            windowed += size // (shape[window.axes[name]] or 1)
        elif 0 in shape:
            growing += size
        else:
            fixed += size
    return _StateSizes(fixed, growing, windowed)


def _roles_of(
    specs: Sequence[TensorSpec], known: Mapping[str, InputRole], label: str
) -> dict[TensorSpec, InputRole]:
    """The role of each input. Raises ModelError if a required one has none."""
    roles = {spec: known[spec.name] for spec in specs if spec.name in known}
    names = [spec.name for spec in specs if spec not in roles and not spec.optional]
    if _ENCODED in names or any(".encoder." in name for name in names):
        raise ModelError(f"{label} takes {listed(names)}, but no model beside it gives that")
    if InputRole.TOKENS not in roles.values():
        raise ModelError(f"{label} is not a decoder: it takes no token ids, but {listed(names)}")
    if names:
        raise ModelError(
            f"cannot tell what to feed to {listed(names)} of {label}. If it is a language model, "
            "run it with Session.stream, and feed that input yourself. If it is an encoder such as "
            "BERT, it cannot generate text: use Embedder or Reranker."
        )
    for spec, role in roles.items():
        if spec.shape is None:
            continue
        is_fixed = role is InputRole.TOKENS and spec.shape and isinstance(spec.shape[-1], int)
        if len(spec.shape) not in role.ranks or (is_fixed and spec.shape[-1] != 1):
            raise ModelError(
                f'input "{spec.name}" of {label} has the shape {spec.shape}, but generating needs '
                f"rank {role.ranks[0]} and a free length"
            )
    return roles


class Encoded(NamedTuple):
    """What an encoder gave. Several calls may start from it."""

    outputs: Mapping[str, Array]
    inputs: Mapping[str, Array]


class Encoder:
    def __init__(self, session: Session) -> None:
        self.session = session
        self._specs = {spec.name: spec for spec in session.inputs}
        self.takes_tokens = "input_ids" in self._specs
        hidden = session.outputs[0]
        self.outputs = [*session.outputs, TensorSpec(_ENCODED, hidden.dtype, hidden.shape)]
        self.outputs.append(TensorSpec(_ENCODER_MASK, np.dtype(np.int64), (None, None)))

    def request(self, inputs: Mapping[str, Any]) -> Request:
        """Check the inputs of one sequence. A mask that is left out hides nothing."""
        if (
            isinstance(inputs, Mapping)
            and "input_ids" in inputs
            and "attention_mask" in self._specs
        ):
            dtype = self._specs["attention_mask"].dtype
            inputs = {"attention_mask": np.ones(np.shape(inputs["input_ids"]), dtype), **inputs}
        request = executor_of(self.session).request(inputs)
        for name, array in request.inputs.items():
            if array.ndim > 1 and len(array) != 1:
                raise InputError(
                    f'input "{name}" holds {len(array)} sequences, but a call generates one. '
                    "Calls from several threads run as one batch."
                )
        return request

    def run(self, request: Request, watch: Watch | None) -> Encoded:
        request.watch = watch
        outputs = executor_of(self.session).run(request)
        hidden = next(iter(outputs.values()))
        mask = request.inputs.get("attention_mask", np.ones(hidden.shape[:2], np.int64))
        return Encoded({_ENCODED: hidden, _ENCODER_MASK: mask, **outputs}, request.inputs)
