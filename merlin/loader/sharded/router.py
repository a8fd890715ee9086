"""`preprocess`: turns a batch into the requests that its slices make of the shards."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from merlin.loader.kernels import route
from merlin.loader.kernels.memory import HostArray, empty
from merlin.loader.sharded.bags import Bags, read_bags
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.routed import Routed, Routes, Span

Weights = Mapping[str, Any] | None
"""For some features, weights parallel to the ids, or the name of the input that holds them."""

_MOST_ENTRIES = 2**31 - 1


@dataclass(frozen=True)
class Destination:
    """All that routing knows of a table. `features` are names and sequence lengths."""

    name: str
    layout: Layout
    combiner: str
    features: tuple[tuple[str, int | None], ...]
    capacity: int | None
    may_drop: bool


@dataclass(frozen=True)
class Router:
    """Holds no weights, so it is cheap to pickle, and its methods are pure and thread-safe.

    The batch is cut into `slices` runs of samples, one for each device that feeds the shards.
    With `padded`, tables that have no capacity get the next power of two that fits the batch, so
    that a compiler sees few shapes.
    """

    tables: tuple[Destination, ...]
    slices: int
    padded: bool = False

    @property
    def feature_names(self) -> list[str]:
        return [name for table in self.tables for name, _ in table.features]

    def route(self, inputs: Mapping[str, Any], weights: Weights = None) -> Routed:
        tables, num_rows = {}, 0
        for table, features, num_rows in self._read(inputs, weights):
            requests = _Requests(table, features, num_rows, self.slices)
            tables[table.name] = requests.pack(self._capacity(table, int(requests.counts.max())))
        return Routed(tables, num_rows, -(-num_rows // self.slices), self)

    def ensure_routed(self, inputs: Routed | Mapping[str, Any], weights: Weights = None) -> Routed:
        """Route `inputs`, unless this router or an equal one has done so."""
        if not isinstance(inputs, Routed):
            return self.route(inputs, weights)
        if weights is not None:
            raise ValueError("Routed ids already hold their weights. Give those to preprocess.")
        if inputs.router is not self and inputs.router != self:
            raise ValueError(
                "These ids were routed for other tables, features or shards. Call preprocess on "
                "the ShardedEmbedding that looks them up."
            )
        return inputs

    def largest_partitions(self, inputs: Mapping[str, Any]) -> dict[str, int]:
        """For each table, the capacity that this batch needs."""
        return {
            table.name: int(_Requests(table, features, num_rows, self.slices).counts.max())
            for table, features, num_rows in self._read(inputs, None)
        }

    def _read(
        self, inputs: Mapping[str, Any], weights: Weights
    ) -> Iterator[tuple[Destination, dict[str, Bags], int]]:
        weights = {} if weights is None else weights
        for label, value in (("inputs", inputs), ("weights", weights)):
            if not hasattr(value, "keys"):
                raise TypeError(f"{label} must map feature names to values, got a {type(value)}.")
        if unknown := [name for name in weights if name not in self.feature_names]:
            raise ValueError(f"There are weights for {unknown}, not among {self.feature_names}.")
        sizes: dict[int, str] = {}
        for table in self.tables:
            features = {}
            for name, length in table.features:
                with _naming(f"Feature {name!r} of table {table.name!r}"):
                    bags = read_bags(inputs, name, weights.get(name), table.layout.size, length)
                features[name] = bags
                sizes.setdefault(len(bags.starts), name)
            if len(sizes) > 1:
                found = ", ".join(f"{name!r} has {rows}" for rows, name in sizes.items())
                raise ValueError(f"The features must have the same number of rows: {found}.")
            yield table, features, next(iter(sizes))

    def _capacity(self, table: Destination, needed: int) -> int | None:
        if table.capacity is None:
            return 1 << max(needed - 1, 1).bit_length() if self.padded else None
        if needed > table.capacity and not table.may_drop:
            raise ValueError(
                f"Table {table.name!r} (features {[name for name, _ in table.features]}) has "
                f"max_ids_per_partition={table.capacity}, but this batch needs {needed}. Raise "
                "it (recommend_max_ids finds a value), or set allow_id_dropping=True."
            )
        return table.capacity


class _Requests:
    """One table's entries, located and counted, but still in the batch's order."""

    def __init__(
        self, table: Destination, features: dict[str, Bags], num_rows: int, slices: int
    ) -> None:
        self.layout, self.spans = table.layout, list[Span]()
        for name, bags in features.items():
            self.spans.append(Span(name, self.spans[-1].stop if self.spans else 0, bags.shape))
        width, slice_rows = self.spans[-1].stop, -(-num_rows // slices)
        self.slice_bags = slice_rows * width
        most = max(slices * self.slice_bags, sum(len(bags.ids) for bags in features.values()))
        if most > _MOST_ENTRIES:
            raise ValueError(f"Table {table.name!r} takes under 2**31 ids and bags a batch.")
        self.counts = np.zeros((slices, table.layout.shards), np.int64)
        self.parts = []
        first_rows = np.minimum(np.arange(slices + 1) * slice_rows, num_rows)
        combiner = route.COMBINERS.index(table.combiner)
        for span, bags in zip(self.spans, features.values(), strict=True):
            out, ends = _buffers(len(bags.ids), np.int64), empty((num_rows + 1,), np.int64)
            bounds = bags.starts, bags.stops
            route.list_ids(bags.ids, bags.weights, bounds, combiner, span.start, width, out, ends)
            owners, rows = table.layout.locate(out[0][: ends[-1]])
            route.count_partitions(owners, ends[first_rows], self.counts)
            self.parts.append((owners, ends[first_rows], (rows, out[1], out[2])))

    def pack(self, capacity: int | None) -> Routes:
        counts = self.counts if capacity is None else np.minimum(self.counts, capacity)
        size = int(counts.sum()) if capacity is None else counts.size * capacity
        rows, bags, weights = out = _buffers(size, self.layout.row_dtype)
        if capacity is not None:
            rows[:], bags[:], weights[:] = self.layout.height, self.slice_bags, 0
            rows, bags, weights = (buffer.reshape(*counts.shape, capacity) for buffer in out)
        cursors = partition_starts(counts, rows)
        stops = cursors + counts
        for owners, bounds, entries in self.parts:
            route.fill_partitions(owners, bounds, entries, self.slice_bags, cursors, stops, out)
        dropped = int(self.counts.sum() - counts.sum())
        return Routes(rows, bags, weights, counts.astype(np.int32), tuple(self.spans), dropped)


def partition_starts(counts: HostArray, buffer: HostArray) -> HostArray:
    """Where each partition starts in the flattened `buffer`, packed or not."""
    if buffer.ndim == 1:
        return counts.cumsum(dtype=np.int64).reshape(counts.shape) - counts
    return np.arange(counts.size).reshape(counts.shape) * buffer.shape[-1]


def _buffers(size: int, row_dtype: type[np.integer]) -> tuple[HostArray, HostArray, HostArray]:
    return empty((size,), row_dtype), empty((size,), np.int32), empty((size,), np.float32)


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{subject}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error
