"""Finds a `max_ids_per_partition` for each table from a sample of batches."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

from merlin.loader.arguments import check_integer
from merlin.loader.sharded.placement import Engine

_MULTIPLE = 8


def recommend_max_ids(
    sharded: Engine, batches: Iterable[Any], *, limit: int = 100, headroom: float = 1.25
) -> dict[str, int]:
    """A `max_ids_per_partition` for each table: its largest partition, times `headroom`.

    Scans the first `limit` batches, which are inputs or a loader's `(features, targets)`. The
    answer holds for the batch size, shard count and layouts that it was measured with.
    """
    if not headroom >= 1:
        raise ValueError(f"headroom must be at least 1, got {headroom!r}.")
    needs = [
        sharded._placement.router.largest_partitions(one[0] if isinstance(one, tuple) else one)
        for one in islice(batches, check_integer("limit", limit, 1))
    ]
    if not needs:
        raise ValueError("recommend_max_ids needs at least one batch.")
    largest = {name: max(1, *(need[name] for need in needs)) for name in needs[0]}
    return {name: math.ceil(n * headroom / _MULTIPLE) * _MULTIPLE for name, n in largest.items()}
