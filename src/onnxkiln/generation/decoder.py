"""A decoder's sessions, and what each of their inputs is for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onnxkiln.base.errors import InputError, ModelError
from onnxkiln.base.runner import Request, Watch
from onnxkiln.base.signature import Signature, listed
from onnxkiln.base.specs import Array, TensorSpec
from onnxkiln.base.state import usual_pairs
from onnxkiln.runtime.session import Session, executor_of

# A longer prompt runs in chunks, which bounds its masks and activations.
_CHUNK = 256


class _Input(NamedTuple):
    """`value` takes the new tokens, and the number of those before them."""

    ranks: tuple[int, ...]
    value: Callable[[Sequence[int], int], ArrayLike]


_TOKENS = _Input((2, 1), lambda new, past: new)
_MASK = _Input((2,), lambda new, past: np.ones(past + len(new), np.int64))
_POSITIONS = _Input((2, 1), lambda new, past: np.arange(past, past + len(new)))
_HAS_PAST = _Input((1, 0), lambda new, past: past > 0)
_INPUTS = {
    "input_ids": _TOKENS,
    "attention_mask": _MASK,
    "mask": _MASK,
    "position_ids": _POSITIONS,
    "positions": _POSITIONS,
    "cache_position": _POSITIONS,
    "use_cache_branch": _HAS_PAST,
    "num_logits_to_keep": _Input((0, 1), lambda new, past: 1),
    "past_sequence_length": _Input((0, 1), lambda new, past: past),
    "total_sequence_length": _Input((0, 1), lambda new, past: past + len(new)),
}
_ENCODED, _ENCODER_MASK = "encoder_hidden_states", "encoder_attention_mask"


class Decoder:
    """`earlier` are the outputs of the models that run before this one, which it may take."""

    def __init__(
        self,
        session: Session,
        label: str,
        earlier: Sequence[TensorSpec],
        usual_names: Mapping[str, str],
    ) -> None:
        self.session = session
        appends = executor_of(session).interface.appends
        self.pairs = usual_pairs(session.inputs, session.outputs, appends)
        rest = [spec for spec in session.inputs if spec.name not in self.pairs.values()]
        # Which earlier output is the first value of each state, or the lasting value of an input.
        sources = {name: output for output, name in usual_pairs(session.inputs, earlier).items()}
        sources |= {spec.name: spec.name for spec in earlier}
        self._states = {name: sources[name] for name in self.pairs.values() if name in sources}
        self._constants = {spec: sources[spec.name] for spec in rest if spec.name in sources}
        self._fed = _recognize([s for s in rest if s not in self._constants], label, usual_names)

        logits = _find_logits([s for s in session.outputs if s.name not in self.pairs], label)
        self.logits = logits.name
        size = logits.shape[-1] if logits.shape else None
        self.vocabulary = size if isinstance(size, int) else None
        self._has_branches = _HAS_PAST in self._fed.values()
        tokens = next(spec for spec, role in self._fed.items() if role is _TOKENS)
        self._chunk = 1 if tokens.shape and tokens.shape[-1] == 1 else _CHUNK

    def first_state(self, earlier: Mapping[str, Array]) -> dict[str, Array]:
        return {name: earlier[source] for name, source in self._states.items()}

    def constants(self, earlier: Mapping[str, Array]) -> dict[str, Array]:
        values = {
            spec.name: earlier[source].astype(spec.dtype, copy=False)
            for spec, source in self._constants.items()
        }
        return Signature([*self._constants], ()).check_inputs(values)

    def span(self, known: int, fed: int) -> range:
        """The positions of the next step, of `known` tokens of which the state holds `fed`."""
        if not self.pairs:
            return range(known)
        # Exporters trace the branch that has a past on one token, which needs no causal mask.
        whole = self._has_branches and not fed
        return range(fed, known if whole else min(known, fed + self._chunk))

    def inputs(self, new: Sequence[int], past: int) -> dict[str, Array]:
        return {
            spec.name: np.array(
                role.value(new, past),
                spec.dtype,
                ndmin=role.ranks[0] if spec.shape is None else len(spec.shape),
            )
            for spec, role in self._fed.items()
        }


def _recognize(
    specs: Sequence[TensorSpec], label: str, usual_names: Mapping[str, str]
) -> dict[TensorSpec, _Input]:
    roles = {}
    for spec in specs:
        name = usual_names.get(spec.name, spec.name).lower().removeprefix("decoder_")
        if name in _INPUTS:
            roles[spec] = _INPUTS[name]
    unknown = [spec for spec in specs if spec not in roles and not spec.optional]
    integers = [spec for spec in unknown if spec.dtype.kind == "i"]
    if _TOKENS not in roles.values() and len(integers) == 1:
        roles[integers[0]] = _TOKENS
        unknown.remove(integers[0])
    names = [spec.name for spec in unknown]
    if _ENCODED in names or any(".encoder." in name for name in names):
        raise ModelError(f"{label} takes {listed(names)}, but no model beside it gives that")
    if _TOKENS not in roles.values():
        raise ModelError(f"{label} is not a decoder: it takes no token ids, but {listed(names)}")
    if names:
        raise ModelError(
            f"cannot tell what to feed to {listed(names)} of {label}: that is no mask or position, "
            "and no output continues it. Drive this model with Session.stream."
        )
    for spec, role in roles.items():
        if spec.shape is None:
            continue
        is_fixed = role is _TOKENS and spec.shape and isinstance(spec.shape[-1], int)
        if len(spec.shape) not in role.ranks or (is_fixed and spec.shape[-1] != 1):
            raise ModelError(
                f'input "{spec.name}" of {label} has the shape {spec.shape}, but generating needs '
                f"rank {role.ranks[0]} and a free length"
            )
    return roles


def _find_logits(outputs: Sequence[TensorSpec], label: str) -> TensorSpec:
    floats = [spec for spec in outputs if spec.dtype.kind == "f"]
    named = [spec for spec in floats if "logit" in spec.name.lower()]
    # Hidden states look like logits, and their greatest feature like a token.
    others = [s for s in floats if not any(word in s.name for word in ("hidden", "embedding"))]
    if not named and not others:
        names = listed([spec.name for spec in outputs])
        raise ModelError(f"{label} gives no logits, only {names}. Export it for text generation.")
    return (named or others)[0]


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

    def run(self, request: Request, watch: Watch | None) -> dict[str, Array]:
        request.watch = watch
        outputs = executor_of(self.session).run(request)
        hidden = next(iter(outputs.values()))
        mask = request.inputs.get("attention_mask", np.ones(hidden.shape[:2], np.int64))
        return {_ENCODED: hidden, _ENCODER_MASK: mask, **outputs}
