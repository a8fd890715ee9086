"""`preprocess`: turns a batch into the requests that its slices make of the shards."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from merlin.loader.sharded.bags import FeatureBags, read_bags
from merlin.loader.sharded.layouts import Layout
from merlin.loader.sharded.partitions import Requests
from merlin.loader.sharded.routed import Routed

Weights = Mapping[str, Any] | None
"""For some features, weights parallel to the ids, or the name of the input that holds them."""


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
        tables = {}
        for table, features in self._read(inputs, weights):
            requests = Requests(table.layout, table.combiner, features, self.slices)
            tables[table.name] = requests.pack(self._capacity(table, requests.largest))
        return Routed(tables, requests.num_rows, requests.slice_rows, self)

    def ensure_routed(self, inputs: Routed | Mapping[str, Any], weights: Weights = None) -> Routed:
        """Route `inputs`, unless this router or an equal one has done so."""
        if not isinstance(inputs, Routed):
            entries = getattr(inputs, "extras", inputs)
            for name, entry in entries.items() if isinstance(entries, Mapping) else ():
                if isinstance(entry, Routed) and entry.router == self:
                    raise routed_twice(name)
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
            table.name: Requests(table.layout, table.combiner, features, self.slices).largest
            for table, features in self._read(inputs, None)
        }

    def _read(
        self, inputs: Mapping[str, Any], weights: Weights
    ) -> Iterator[tuple[Destination, dict[str, FeatureBags]]]:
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
            yield table, features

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
