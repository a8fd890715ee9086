"""HugeCTR's routing of keys to shards."""

from typing import Any

import numpy as np

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.arrays import to_numpy
from merlin.loader.kernels.memory import HostArray


def distribute_keys(
    keys: Any, shards: int, mode: str = "distributed"
) -> tuple[list[HostArray], list[HostArray], HostArray]:
    """Split `(batch, slots, max_nnz)` keys, padded with -1, into a CSR matrix for each shard.

    "distributed" sends key k to shard `k % shards`, and every shard has all `batch * slots` rows.
    "localized" sends slot s to shard `s % shards`, which has only the rows of its own slots.
    Rows are sample-major and keys stay global. Returns `(row_offsets, values, nnz)`, each with
    one entry per shard.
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
