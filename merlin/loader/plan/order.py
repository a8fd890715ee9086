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

    Groups are spread over a power of two of slots and sorted by their slot's reversed bits.
    Each bit is first flipped at random, by a coin that depends on the bits above it.
    """
    if count <= 1:
        return list(range(count))
    bits = (count - 1).bit_length()
    slots = (np.arange(count, dtype=np.int64) << bits) // count
    ranks = np.zeros(count, np.int64)
    for depth in range(bits):
        path = (slots >> (bits - depth)) | (1 << depth)
        coins = hash_integers(path.astype(np.uint64) ^ np.uint64(key)).view(np.int64)
        ranks |= (((slots >> (bits - depth - 1)) ^ coins) & 1) << depth
    order: list[int] = np.argsort(ranks).tolist()
    return order


def row_order(rows: int, key: int, group: int) -> HostArray:
    """The permutation of one group's rows that its pieces are ranges of."""
    return permutation(rows, derive_key(key, "group", group))
