"""HugeCTR's routing of keys to shards."""

from typing import Any

import numpy as np

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.arrays import to_numpy
from merlin.loader.kernels.memory import HostArray


def distribute_keys(
    keys: Any, shards: int, mode: str = "distributed"
) -> tuple[list[HostArray], list[HostArray], HostArray]:
    """Split keys into a CSR matrix for each shard, as HugeCTR does.

    Args:
        keys: integers of shape `(batch, slots, max_nnz)`, padded with -1.
        shards: the number of shards.
        mode: "distributed" sends key k to shard `k % shards`, and every shard has all
            `batch * slots` rows. "localized" sends slot s to shard `s % shards`, which has only
            the rows of its own slots.

    Returns:
        `(row_offsets, values, nnz)`, each with an entry for each shard. The rows go sample by
        sample, and the keys keep their values.

    Examples:
        >>> from merlin.loader.sharded import distribute_keys
        >>> row_offsets, values, nnz = distribute_keys([[[1, 2], [4, -1], [3, 7]]], shards=2)
        >>> values[1].tolist(), row_offsets[1].tolist(), nnz.tolist()
        ([1, 3, 7], [0, 1, 1, 3], [2, 3])
    """
    keys, shards = to_numpy(keys), check_integer("shards", shards, 1)
    check_choice("mode", mode, ("distributed", "localized"))
    if keys.ndim != 3 or keys.dtype.kind not in "iu":
        raise ValueError(
            "keys must be integers of shape (batch, slots, max_nnz), got "
            f"{keys.dtype} of shape {keys.shape}."
        )
    if mode == "distributed":
        owners = np.where(keys >= 0, keys.astype(np.uint64) % np.uint64(shards), shards)
        parts = ((keys, owners == shard) for shard in range(shards))
    else:
        parts = ((own, own >= 0) for own in (keys[:, shard::shards] for shard in range(shards)))
    row_offsets, values = [], []
    for own, kept in parts:
        row_offsets.append(np.concatenate([[0], np.cumsum(kept.sum(axis=2), dtype=np.int64)]))
        values.append(own[kept])
    return row_offsets, values, np.array([len(each) for each in values], np.int64)
