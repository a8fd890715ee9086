"""A batch's ids, sorted by the shard that holds them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from merlin.loader.arrays import Array


@dataclass(frozen=True)
class Span:
    """A feature's bags among those of one sample, and the shape that they take."""

    feature: str
    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


@dataclass(frozen=True, eq=False)
class Routes:
    """What each source slice of the batch asks of each shard of one table.

    A sample has `width` bags, those of the table's features side by side, and slice `s` has the
    samples from `s * slice_rows` on. An entry means

        pooled[s, bags[i]] += weights[i] * shard[rows[i]]

    where `pooled` is `(slices, slice_rows * width, dim)`. The combiner's divisor is already in
    the weight. `counts` is `(slices, shards)`, and the partitions follow each other in that order.

    The three buffers are 1-D and packed, or with a capacity `(slices, shards, capacity)`. Unused
    places then have weight 0, and a row and a bag one past the end of the largest shard and of a
    slice. The bags [0, 3] [5] on one slice and two "mod" shards of 3 rows, with `mean`:

        packed        rows 0   1   2          counts 1 2
                      bags 0   0   1
                   weights 0.5 0.5 1

        capacity 2    rows 0   3 | 1   2
                      bags 0   2 | 0   1
                   weights 0.5 0 | 0.5 1
    """

    rows: Array
    bags: Array
    weights: Array
    counts: Array
    spans: tuple[Span, ...]
    dropped: int = 0

    @property
    def width(self) -> int:
        return self.spans[-1].stop


@dataclass(frozen=True, eq=False, repr=False)
class Routed:
    """The result of `preprocess`. `router` made it; an engine takes only what its own made."""

    tables: Mapping[str, Routes]
    num_rows: int
    slice_rows: int
    router: Any

    @property
    def dropped(self) -> dict[str, int]:
        """For each table, the ids that did not fit in `max_ids_per_partition`."""
        return {name: routes.dropped for name, routes in self.tables.items()}

    def __repr__(self) -> str:
        return f"Routed({self.num_rows} rows for tables {list(self.tables)})"
