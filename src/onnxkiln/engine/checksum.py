"""The checksum of a block of an export's weights. Hosts call the runtime's `checksum` for it."""

from collections.abc import Iterable

import numpy as np

LANES = 8
FACTOR = 0x5B1D_73E9_A4C2_6F35  # Odd, so that a change to any one sum changes the checksum.


def folded(sums: Iterable[int]) -> int:
    result = 0
    for total in sums:
        result = (result * FACTOR + total) % 2**64
    return result


def checksum(block: bytes) -> int:
    """Fletcher's two sums, for each lane of 32-bit words.

    The first sum notices a changed word, and the second one that has moved. Neither can overflow.
    """
    sums = np.frombuffer(block, "<u4").reshape(-1, LANES).cumsum(axis=0, dtype=np.uint64)
    return folded(np.column_stack([sums[-1], sums.sum(axis=0)]).ravel().tolist())
