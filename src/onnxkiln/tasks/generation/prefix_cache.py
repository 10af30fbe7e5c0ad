"""The prefix cache: the states of recent calls, from which a later call goes on.

A call resumes only where that gives the same bits as reading its whole prompt: see
`DecoderSpec.resume_point`. A state that can rewind serves any prefix of its text. One that cannot,
such as a hybrid model's, serves only texts that begin with all of its own. One with a sliding
window lies between the two, as it can rewind only so far.

A caller could tell from a hit what another has sent, so only calls with equal salts share states.

One thread at a time uses the cache. An interruption can lose an entry, but not damage one.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from onnxkiln.base.specs import Array
from onnxkiln.runtime.stream import Stream, earliest_length, fork_prefix, state_bytes
from onnxkiln.tasks.generation.decoder import Decoder
from onnxkiln.tasks.generation.sequence import Generation

_MOST_ENTRIES = 256  # Each call compares its prompt with all of them.
_MOST_SPARE_BYTES = 128 << 20
# A call takes an entry over if that loses at most this many positions. Otherwise it makes a copy.
_MOST_LOST = 24
# A template often ends a prompt with a few tokens that the next turn's prompt does not have there.
_TEMPLATE_TAIL = 8


class Entry(NamedTuple):
    tokens: Array  # Those that may be reused. A stream that can rewind may hold more.
    fed: int  # How many the stream holds.
    stream: Stream
    earliest: int  # The fewest that it can rewind to.
    salt: str | None
    nbytes: int = 0


class Match(NamedTuple):
    entry: Entry | None
    fed: int  # How many of its positions serve the text.
    may_take_over: bool = False  # Otherwise the call needs a copy.
    snapshots: Sequence[int] = ()  # Positions at which the call should `keep` a copy of its state.


def common_length(a: Array, b: Array) -> int:
    shorter = min(len(a), len(b))
    different = np.flatnonzero(a[:shorter] != b[:shorter])
    return int(different[0]) if len(different) else shorter


class PrefixCache:
    def __init__(self, decoder: Decoder, limit: int) -> None:
        self._decoder, self.limit = decoder, limit
        self._entries: list[Entry] = []  # The least recently used is first.
        # A spare stream. Reusing its memory saves a new call some page faults.
        self._spare: list[Stream] = []

    def close(self) -> None:
        self.limit, self._entries, self._spare = 0, [], []

    def entry(self, generation: Generation, fed: int, stream: Stream) -> Entry:
        """Describe a call's state."""
        reusable = (
            fed if self._decoder.spec.resumes_anywhere else min(fed, generation.prompt_length)
        )
        earliest = earliest_length(stream) if self._decoder.can_rewind else fed
        tokens = np.array(generation.tokens[:reusable], np.int64)
        return Entry(tokens, fed, stream, earliest, generation.cache_salt)

    def find(self, text: Array, salt: str | None, running: Iterable[Entry]) -> Match:
        """The cached or running call that has read the most of `text`."""
        if not self.limit:
            return Match(None, 0)
        decoder, length = self._decoder, len(text)
        # Cached entries are first, and so win a tie: only they can be taken over.
        entries = [*reversed(self._entries), *(running if decoder.can_rewind else ())]
        shared = [common_length(each.tokens, text) if each.salt == salt else 0 for each in entries]
        usable = [self._usable(each, n, length) for each, n in zip(entries, shared, strict=True)]
        fed = max(usable, default=0)
        best = entries[usable.index(fed)] if fed else None
        is_close = decoder.can_rewind and best is not None and len(best.tokens) - fed <= _MOST_LOST
        may_take_over = is_close and usable.index(fed) < len(self._entries)
        # Where this text parts from an earlier one, as after a system prompt, the next may too.
        wanted = (
            (max(shared, default=0), length - _TEMPLATE_TAIL) if decoder.needs_snapshots else ()
        )
        points = {decoder.spec.resume_point(length, at_most) for at_most in wanted}
        first = fed if may_take_over else fed + 1  # An entry that is copied stays in the cache.
        return Match(best, fed, may_take_over, sorted(x for x in points if x >= first))

    def blank(self) -> Stream:
        stream = self._spare.pop() if self._spare else self._decoder.stream()
        stream.reset()
        return stream

    def take_over(self, entry: Entry, fed: int) -> Stream:
        self._entries = [each for each in self._entries if each is not entry]
        entry.stream.rewind(entry.fed - fed)
        return entry.stream

    def copy(self, entry: Entry, fed: int, capacity: int, blank: Stream) -> Stream:
        """A stream with the entry's first `fed` positions, in the memory of a blank one."""
        self._entries = sorted(self._entries, key=lambda each: each is entry)
        return fork_prefix(entry.stream, fed, capacity, blank)

    def keep(self, entry: Entry) -> None:
        """Take a stream that no call uses any more, and evict what is then over the limit."""
        decoder, entry = self._decoder, entry._replace(nbytes=state_bytes(entry.stream))
        is_whole = entry.fed == (entry.stream.length if decoder.can_rewind else len(entry.tokens))
        if not (is_whole and entry.fed and entry.nbytes <= self.limit):
            self._spare = [entry.stream] if entry.nbytes <= _MOST_SPARE_BYTES else []
            return
        entries = [*(each for each in self._entries if not self._covers(entry, each)), entry]
        while len(entries) > _MOST_ENTRIES or sum(each.nbytes for each in entries) > self.limit:
            del entries[0]
        self._entries = entries

    def _usable(self, entry: Entry, shared: int, length: int) -> int:
        spec = self._decoder.spec
        is_alike = spec.last_limit(entry.fed) == spec.last_limit(length)
        if not (shared and is_alike and entry.fed <= spec.longest_chunked):
            return 0
        point = spec.resume_point(length, shared)
        return point if entry.earliest <= point <= entry.fed else 0

    def _covers(self, new: Entry, old: Entry) -> bool:
        """Whether the new entry serves every text that the old one serves."""
        spec = self._decoder.spec
        if new.earliest > old.earliest or new.salt != old.salt:
            return False
        is_alike = spec.last_limit(old.fed) == spec.last_limit(new.fed)
        return is_alike and common_length(old.tokens, new.tokens) == len(old.tokens)
