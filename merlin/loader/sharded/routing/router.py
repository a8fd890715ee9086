"""`preprocess`: checks a batch's ids and sorts them by the shard that holds them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from merlin.loader.sharded.ids import TableIds
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.routing.bags import FeatureBags, read_bags
from merlin.loader.sharded.routing.partitions import Partitioner, Routes
from merlin.loader.sharded.routing.sequences import Cut

Weights = Mapping[str, Any] | None
"""For some features, weights parallel to the ids, or the name of the input that holds them."""

Features = Iterable[str] | None
"""The names of the features to work on. None stands for all."""

Keep = Mapping[str, str] | None
"""For some features, which end of a long list stays if their configs do not say."""


@dataclass(frozen=True)
class TableRouting:
    """All that routing knows of a table. `features` are names and sequence lengths."""

    name: str
    layout: Layout
    combiner: str
    features: tuple[tuple[str, int | None], ...]
    capacity: int | None
    may_drop: bool
    ids_digest: str | None = None
    ids: TableIds | None = field(default=None, compare=False, repr=False)
    cuts: tuple[tuple[str, Cut], ...] = field(default=(), compare=False)

    def cut_of(self, feature: str, keep: str | None = None) -> Cut:
        """`keep` holds if the feature names none. The pickles of version 0.1 have no cuts."""
        own = dict(self.cuts).get(feature, Cut("first", counts_padding=True))
        return own._replace(keep=own.keep or keep)


class Routed:
    """The result of `preprocess`. `router` made it; an engine takes only what its own made.

    `tables` has only those of the features that were asked for.
    """

    # Not a dataclass: Lightning rebuilds those in a batch, and fails on the frozen ones within.
    def __init__(
        self, tables: Mapping[str, Routes], num_rows: int, slice_rows: int, router: "Router"
    ) -> None:
        self.tables, self.router = tables, router
        self.num_rows, self.slice_rows = num_rows, slice_rows

    @property
    def feature_names(self) -> list[str]:
        return [span.feature for routes in self.tables.values() for span in routes.spans]

    @property
    def dropped(self) -> dict[str, int]:
        """For each table, the ids that did not fit in `max_ids_per_partition`."""
        return {name: routes.dropped for name, routes in self.tables.items()}

    def __repr__(self) -> str:
        return f"Routed({self.num_rows} rows for tables {list(self.tables)})"


Inputs = Routed | Mapping[str, Any]
"""Ids that `preprocess` has routed, or plain ones by feature."""


@dataclass(frozen=True)
class Router:
    """Holds no weights, and its methods are pure and thread-safe.

    The batch is cut into `slices` runs of samples, one for each device that feeds the shards.
    With `padded`, tables that have no capacity get the next power of two that fits the batch, so
    that a compiler sees few shapes.
    """

    tables: tuple[TableRouting, ...]
    slices: int
    padded: bool = False

    @property
    def feature_names(self) -> list[str]:
        return [name for table in self.tables for name, _ in table.features]

    def select(self, features: Features) -> list[str]:
        """The names in `features`, checked, in the order of `feature_names`."""
        known = self.feature_names
        if features is None:
            return known
        names = [features] if isinstance(features, str) else list(features)
        if not names or not all(name in known for name in names):
            raise ValueError(f"features must name one or more of {known}, got {names}.")
        return [name for name in known if name in names]

    def route(
        self,
        inputs: Mapping[str, Any],
        weights: Weights = None,
        features: Features = None,
        keep: Keep = None,
    ) -> Routed:
        tables = {}
        for table, bags in self._read(inputs, weights, self.select(features), keep or {}):
            partitioner = Partitioner(table.layout, table.combiner, bags, self.slices)
            tables[table.name] = partitioner.pack(self._capacity(table, partitioner.largest))
        return Routed(tables, partitioner.num_rows, partitioner.slice_rows, self._without_ids)

    def ensure_routed(
        self, inputs: Inputs, weights: Weights = None, features: Features = None
    ) -> Routed:
        """Route `inputs`, unless this router or an equal one has. Keep only `features`."""
        if not isinstance(inputs, Routed):
            entries = getattr(inputs, "extras", inputs)
            for name, entry in entries.items() if isinstance(entries, Mapping) else ():
                if isinstance(entry, Routed) and entry.router == self:
                    raise routed_twice(name)
            return self.route(inputs, weights, features)
        if weights is not None:
            raise ValueError("Routed ids already hold their weights. Give those to preprocess.")
        if inputs.router is not self._without_ids and inputs.router != self:
            raise ValueError(
                "These ids were routed for other tables, features or shards. Call preprocess on "
                "the ShardedEmbedding that looks them up."
            )
        return inputs if features is None else self._narrow(inputs, self.select(features))

    def largest_partitions(self, inputs: Mapping[str, Any]) -> dict[str, int]:
        """For each table, the capacity that this batch needs."""
        names = self.feature_names
        return {
            table.name: Partitioner(table.layout, table.combiner, features, self.slices).largest
            for table, features in self._read(inputs, None, names, dict.fromkeys(names, "first"))
        }

    def tables_reading(self, names: Sequence[str]) -> list[TableRouting]:
        return [one for one in self.tables if any(name in names for name, _ in one.features)]

    @cached_property
    def _without_ids(self) -> "Router":
        """An equal router for routed ids to carry, since they may be pickled for each batch."""
        return replace(self, tables=tuple(replace(table, ids=None) for table in self.tables))

    def _narrow(self, routed: Routed, names: list[str]) -> Routed:
        check_routed_for(names, routed.feature_names)
        tables = {
            table.name: routed.tables[table.name].only(names, table.layout, routed.slice_rows)
            for table in self.tables_reading(names)
        }
        return Routed(tables, routed.num_rows, routed.slice_rows, routed.router)

    def _read(
        self, inputs: Mapping[str, Any], weights: Weights, names: list[str], keep: Mapping[str, str]
    ) -> Iterator[tuple[TableRouting, dict[str, FeatureBags]]]:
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
                if name not in names:
                    continue
                with _naming(f"Feature {name!r} of table {table.name!r}"):
                    rows = table.layout.size if table.ids is None else table.ids
                    cut = table.cut_of(name, keep.get(name)) if length else None
                    bags = read_bags(inputs, name, weights.get(name), rows, length, cut)
                features[name] = bags
                sizes.setdefault(len(bags.starts), name)
            if len(sizes) > 1:
                found = ", ".join(f"{name!r} has {rows}" for rows, name in sizes.items())
                raise ValueError(f"The features must have the same number of rows: {found}.")
            if features:
                yield table, features

    def _capacity(self, table: TableRouting, needed: int) -> int | None:
        if table.capacity is None:
            return 1 << max(needed - 1, 1).bit_length() if self.padded else None
        if needed > table.capacity and not table.may_drop:
            raise ValueError(
                f"Table {table.name!r} (features {[name for name, _ in table.features]}) has "
                f"max_ids_per_partition={table.capacity}, but this batch needs {needed}. Raise "
                "it (recommend_max_ids finds a value), or set allow_id_dropping=True."
            )
        return table.capacity


def check_routed_for(names: Sequence[str], routed: Sequence[str]) -> None:
    if missing := [name for name in names if name not in routed]:
        raise ValueError(
            f"These ids were routed for the features {routed}, without {missing}. Name those in "
            "the features= of preprocess."
        )


def routed_twice(name: str) -> ValueError:
    return ValueError(
        f"These inputs were already routed by Preprocess. Pass inputs[{name!r}], since routing "
        "them again would lose the weights and masks that it saw."
    )


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{subject}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error
