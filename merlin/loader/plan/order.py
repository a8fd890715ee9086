"""The random choices of an epoch."""

import hashlib

import numpy as np

from merlin.loader.kernels.hashing import hash_integers, permutation
from merlin.loader.kernels.memory import HostArray


def derive_key(*parts: int | str) -> int:
    """64 bits from a tuple. Sums would give seed 1, epoch 0 the order of seed 0, epoch 1."""
    digest = hashlib.blake2b(",".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def group_order(count: int, key: int) -> list[int]:
    """`range(count)` in an order of which every short run samples the whole range evenly.

    The range is halved, and the halves take turns; each orders its own groups likewise. A coin
    decides which half begins, and that one is the larger. For a power of two this is a randomised
    bit reversal; unlike one that skips unused numbers, it is as even for any other count.
    """
    turns = np.arange(count, dtype=np.int64)
    starts, sizes = np.zeros(count, np.int64), np.full(count, count, np.int64)
    for depth in range(max(count - 1, 0).bit_length()):
        path = (turns & ((1 << depth) - 1)) | (1 << depth)
        coins = hash_integers(path.astype(np.uint64) ^ np.uint64(key)).view(np.int64)
        goes_second = (turns >> depth) & 1
        halves = (sizes + 1 - goes_second) // 2
        starts += ((coins ^ goes_second) & 1) * (sizes - halves)
        sizes = halves
    order: list[int] = starts.tolist()
    return order


def row_order(rows: int, key: int, group: int) -> HostArray:
    """The permutation of one group's rows that its pieces are ranges of."""
    return permutation(rows, derive_key(key, "group", group))
