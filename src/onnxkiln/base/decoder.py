"""What a decoder is: the role of each input, its state, and how a text may be cut into steps.

Preparing derives the description, and the manifest holds it. Generating, the check and the choice
of arithmetic all read it.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.specs import LONGEST_AXIS, Array, TensorSpec

# Prefill takes this many tokens at a time where it may, which bounds its masks and activations.
CHUNK = 256

# An output as wide as a smaller table is taken for logits only if its name says so.
_LEAST_VOCABULARY = 2000


class InputRole(enum.StrEnum):
    """What an input holds in a step."""

    TOKENS = enum.auto()
    MASK = enum.auto()  # One flag for each position, those of the past included.
    POSITIONS = enum.auto()
    HAS_PAST = enum.auto()
    LOGITS_TO_KEEP = enum.auto()
    PAST_LENGTH = enum.auto()
    TOTAL_LENGTH = enum.auto()

    @property
    def ranks(self) -> tuple[int, ...]:
        """The ranks that such an input may have, the usual one first."""
        return _RANKS.get(self, (0, 1))


_RANKS = {
    InputRole.TOKENS: (2, 1),
    InputRole.MASK: (2,),
    InputRole.POSITIONS: (2, 1, 3),  # Multimodal rotary embeddings take one set for each axis.
    InputRole.HAS_PAST: (1, 0),
}


class DecoderSpec(NamedTuple):
    """A model that takes tokens. It can generate if it has `logits`, and all its inputs are known.

    The meaning of a text is what one run over all of it gives. `span` cuts it into steps that
    compute the same.
    """

    roles: Mapping[str, InputRole]  # By the name of the input.
    logits: str | None
    vocabulary: int | None  # The number of rows in the table that the tokens index.
    state: Mapping[str, str]  # The input that each output feeds.
    takes_one_token: bool = False  # Its tokens have a fixed length of 1.
    # The check sets this if several tokens after a past give what the whole text gives.
    takes_chunks: bool = False
    # Preparing sets this if a position gets the very same bits however the text is cut into steps.
    is_cut_invariant: bool = False
    # In a longer text, each position depends on the length of the step that computes it.
    longest_chunked: int = LONGEST_AXIS
    # A text that grows beyond one of these lengths needs its whole past computed again, as when
    # Phi-3 changes to its long rotary table.
    length_limits: Sequence[int] = ()

    @property
    def tokens(self) -> str:
        return next(name for name, role in self.roles.items() if role is InputRole.TOKENS)

    def scores_its_vocabulary(self, logits_shape: Sequence[int | str | None] | None) -> bool:
        """Whether it is a language model, whose logits score the same words that it takes."""
        if not (self.logits and self.vocabulary and logits_shape):
            return False
        is_plausible = self.vocabulary >= _LEAST_VOCABULARY or "logit" in self.logits.lower()
        return is_plausible and logits_shape[-1] == self.vocabulary

    @property
    def resumes_anywhere(self) -> bool:
        """Whether the state after any number of tokens is the same, whichever call computed it."""
        return self.is_cut_invariant or self.takes_one_token

    def resume_point(self, length: int, at_most: int) -> int:
        """How many of a prompt's first `at_most` tokens it may take from another call's state.

        The prompt has `length` tokens, and must get the same bits as if it were read whole. Unless
        the decoder `resumes_anywhere`, that holds only at the end of one of its own steps.
        """
        at_most, point = min(at_most, length - 1), 0
        if self.resumes_anywhere:
            return (
                at_most
                if self.last_limit(length) < at_most and length <= self.longest_chunked
                else 0
            )
        while (stop := self.span(length, point).stop) <= at_most:
            point = stop
        return point

    def last_limit(self, length: int) -> int:
        """The greatest of the `length_limits` that a text of this length is beyond, or 0."""
        return max((limit for limit in self.length_limits if limit < length), default=0)

    def span(self, known: int, fed: int, chunk: int = CHUNK) -> range:
        """The positions of the next step, of `known` tokens of which the state holds `fed`.

        If it starts before `fed`, it starts at 0, and the state must be reset.
        """
        if not self.state:
            return range(known)
        if self.takes_one_token:
            return range(fed, fed + 1)
        # Every step must end beyond the limits that the whole text is beyond.
        limit = self.last_limit(known)
        start = fed if fed > limit else 0
        if self.takes_chunks and known <= self.longest_chunked:
            return range(start, min(known, max(start + chunk, limit + 1)))
        return range(start, start + 1 if start else known)


def step_input(spec: TensorSpec, role: InputRole, tokens: Array, past: int, rows: int = 1) -> Array:
    """The input's value in a step that takes `[batch, position]` tokens after `past` others.

    The logits of the last `rows` positions are wanted.
    """
    batch, total = len(tokens), past + tokens.shape[1]
    rank = role.ranks[0] if spec.shape is None else len(spec.shape)
    match role:
        case InputRole.TOKENS:
            return np.array(tokens if rank > 1 else tokens[0], spec.dtype, order="C")
        case InputRole.MASK:
            return np.ones((batch, total), spec.dtype)
        case InputRole.POSITIONS:
            sets = spec.shape[0] if spec.shape and isinstance(spec.shape[0], int) else 1
            positions = np.empty((sets, batch, total - past)[-max(rank, 1) :], spec.dtype)
            positions[...] = np.arange(past, total)
            return positions
        case InputRole.HAS_PAST:
            number = int(past > 0)
        case InputRole.LOGITS_TO_KEEP:
            number = rows
        case InputRole.PAST_LENGTH:
            number = past
        case InputRole.TOTAL_LENGTH:
            number = total
    return np.array(number, spec.dtype, ndmin=rank)
