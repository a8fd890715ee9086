"""The base of every engine: the tables, where their rows live, and the router that feeds them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import numpy as np
from tqdm import tqdm

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.arrays import Array, to_numpy
from merlin.loader.kernels.hashing import truncated_normal
from merlin.loader.kernels.memory import HostArray
from merlin.loader.sharded.configs import FeatureConfig, TableConfig, check_optimizer
from merlin.loader.sharded.ids import TableIds
from merlin.loader.sharded.layouts import Layout, intersect, lay_out, positions
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.routing.router import Routed, Router, TableRouting
from merlin.loader.sharded.routing.sequences import Cut

WEIGHTS = "weights"
_BLOCK_BYTES = 1 << 22

Value = TypeVar("Value")
Rows = tuple[slice | HostArray, HostArray]
"""Some of a shard's own row numbers, and float32 values for those rows."""


@dataclass(frozen=True, eq=False)
class PlacedTable:
    """A table with its layout. Without an optimizer it is frozen."""

    config: TableConfig
    layout: Layout
    optimizer: Optimizer | None
    seed: int

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def dim(self) -> int:
        return self.config.dim

    @property
    def ids(self) -> TableIds | None:
        return self.config.table_ids

    @property
    def row_slots(self) -> tuple[str, ...]:
        return self.optimizer.row_slots if self.optimizer else ()

    @property
    def array_names(self) -> list[str]:
        """The weights, then the slots in the order that the optimizer takes them."""
        return [WEIGHTS, *(self.optimizer.slots if self.optimizer else ())]

    def width(self, array_name: str) -> int:
        return 1 if array_name in self.row_slots else self.dim

    def shape_of(self, shard: int, array_name: str) -> tuple[int, int]:
        return len(self.layout.rows(shard)), self.width(array_name)

    def blocks(self, rows: range) -> Iterator[slice]:
        """Positions in `rows`, a few megabytes at a time."""
        size = max(1, _BLOCK_BYTES // (4 * self.dim))
        return (slice(start, min(start + size, len(rows))) for start in range(0, len(rows), size))

    def fill(self, out: HostArray, array_name: str, shard: int, source: "RowValues") -> None:
        """Write what `source` has of one array of a shard into `out`, a block at a time."""
        for places, values in source(self, array_name, shard):
            out[places] = values

    def collect(self, array_name: str, shards: Iterable[tuple[int, Array]]) -> HostArray:
        """One whole array, from each shard's number and an array that starts with its rows."""
        whole = np.empty((self.layout.size, self.width(array_name)), np.float32)
        for shard, array in shards:
            rows = self.layout.rows(shard)
            whole[rows.start : rows.stop : rows.step] = to_numpy(array[: len(rows)])
        return whole

    def stream(
        self,
        array_name: str,
        shards: Mapping[int, Array],
        gather: Callable[[dict[int, Array]], Mapping[int, Array]] = lambda parts: parts,
    ) -> Iterator[tuple[range, HostArray]]:
        """One whole array in the order of its rows, a block at a time.

        `shards` are the arrays that this process holds. If others hold some, `gather` turns this
        process's parts of a block into those of all shards.
        """
        every = range(self.layout.size)
        held = [self.layout.rows(shard) for shard in range(self.layout.shards)]
        for rows in (every[block] for block in self.blocks(every)):
            shared = [intersect(own, rows) for own in held]
            parts = {n: array[positions(shared[n], held[n])] for n, array in shards.items()}
            values = np.empty((len(rows), self.width(array_name)), np.float32)
            for shard, part in gather(parts).items():
                values[positions(shared[shard], rows)] = to_numpy(part)
            yield rows, values

    def initial(self, array_name: str, rows: range) -> HostArray:
        """The values of a new table. A row's do not depend on which others are asked for."""
        given, shape = self.config.initializer, (len(rows), self.width(array_name))
        if self.optimizer and array_name != WEIGHTS:
            given = self.optimizer.slots[array_name]
        if given is None:
            return self._random(rows)
        if isinstance(given, Real):
            return np.full(shape, given, np.float32)
        if callable(given):
            values = to_numpy(given(np.arange(rows.start, rows.stop, rows.step)))
        else:
            values = to_numpy(given[rows.start : rows.stop : rows.step])
            if len(values) < len(rows):  # It has none for the unknown row.
                values = np.concatenate([values.reshape(-1, self.dim), self._random(rows[-1:])])
        if values.shape != shape:
            raise ValueError(
                f"The initializer of table {self.name!r} was given {len(rows)} row numbers, and "
                f"must return an array of shape {shape}, not {values.shape}."
            )
        return values.astype(np.float32)

    def _random(self, rows: range) -> HostArray:
        ids, digest = self.ids, hashlib.sha256(f"{self.seed} {self.name}".encode()).digest()
        keys = np.arange(rows.start, rows.stop, rows.step) if ids is None else ids.keys(rows)
        return truncated_normal(keys, self.dim, self.dim**-0.5, int.from_bytes(digest[:8]))


RowValues = Callable[[PlacedTable, str, int], Iterable[Rows]]
"""Gives rows of one array of a shard, in any order: `initial_values`, or a checkpoint's `read`."""


def initial_values(table: PlacedTable, array_name: str, shard: int) -> Iterator[Rows]:
    """Every row of a new shard, in order."""
    rows = table.layout.rows(shard)
    return ((block, table.initial(array_name, rows[block])) for block in table.blocks(rows))


class Placement:
    """Everything about sharded tables that is the same on every engine. It holds no weights.

    An engine keeps one as `_placement`, and adds the arrays, the exchange and the arithmetic.
    `slices` and `padded` are the `Router`'s. By default there are as many slices as shards, as on
    a mesh, so that a capacity means the same there.
    """

    def __init__(
        self,
        features: Iterable[FeatureConfig],
        optimizer: Optimizer | None,
        shards: int,
        seed: int = 0,
        allow_id_dropping: bool = False,
        *,
        slices: int | None = None,
        padded: bool = False,
        router_type: type[Router] = Router,
    ) -> None:
        check_optimizer(optimizer)
        self.features = tuple(features)
        self.shards = check_integer("shards", shards, 1)
        configs = _distinct_tables(self.features)
        optimizers = [one.optimizer or optimizer if one.trainable else None for one in configs]
        row_bytes = list(map(_row_bytes, configs, optimizers))
        layouts = lay_out(configs, row_bytes, self.shards)
        self.tables = {
            config.name: PlacedTable(config, layout, own, seed)
            for config, layout, own in zip(configs, layouts, optimizers, strict=True)
        }
        routings = (self._routing(table, allow_id_dropping) for table in self.tables.values())
        self.router = router_type(tuple(routings), slices or self.shards, padded)

    def table(self, name: str) -> PlacedTable:
        if name not in self.tables:
            raise KeyError(f"There is no table {name!r}, only {list(self.tables)}.")
        return self.tables[name]

    def trained_tables(self) -> list[PlacedTable]:
        tables = [table for table in self.tables.values() if table.optimizer]
        if not tables and any(table.config.trainable for table in self.tables.values()):
            raise ValueError("No table has an optimizer. Pass one, such as optimizer=Adagrad(0.1).")
        return tables

    def tables_of(self, routed: Routed) -> list[PlacedTable]:
        """The tables that `routed` has ids for."""
        return [table for table in self.tables.values() if table.name in routed.tables]

    def in_order(self, activations: Mapping[str, Value]) -> dict[str, Value]:
        """`activations` in the order in which the features were given."""
        return {f.name: activations[f.name] for f in self.features if f.name in activations}

    @property
    def id_digests(self) -> dict[str, str]:
        """For each table that has ids, what a file that cannot match rows by id stores of them."""
        return {name: one.ids.digest for name, one in self.tables.items() if one.ids is not None}

    def check_ids(self, saved: Mapping[str, str], what: str, remedy: str) -> None:
        """Raise unless `what` was saved by tables with these `id_digests`."""
        if different := sorted({name for name, _ in saved.items() ^ self.id_digests.items()}):
            raise ValueError(
                f"{what} was saved with other ids for the tables {different}, or with the ids in "
                f"another order. Use {remedy}, which match rows by id."
            )

    def check_gradients(self, routed: Routed, gradients: Mapping[str, Any]) -> list[PlacedTable]:
        """The tables that `routed` trains. Raises unless `gradients` fit their activations."""
        tables = [table for table in self.trained_tables() if table.name in routed.tables]
        names = routed.feature_names
        if not isinstance(gradients, Mapping):
            raise TypeError(f"gradients must map feature names to arrays, got a {type(gradients)}.")
        if unknown := [name for name in gradients if name not in names]:
            raise ValueError(f"There are gradients for {unknown}, not among the features {names}.")
        for table in tables:
            for span in routed.tables[table.name].spans:
                given = gradients.get(span.feature)
                expected = (routed.num_rows, *span.shape, table.dim)
                shape = None if given is None else tuple(np.shape(given))
                if shape != expected:
                    raise ValueError(
                        f"Feature {span.feature!r} needs a gradient of its activation's shape, "
                        f"{expected}; got {shape}."
                    )
        return tables

    def describe(self, title: str = "ShardedEmbedding") -> str:
        """Which rows and how many bytes, slots included, each shard holds."""
        lines = [f"{title}(features={[each.name for each in self.features]}, shards={self.shards})"]
        for shard in range(self.shards):
            held = [
                (table, rows, len(rows) * _row_bytes(table.config, table.optimizer))
                for table in self.tables.values()
                if (rows := table.layout.rows(shard))
            ]
            lines.append(f"  shard {shard}: {_bytes(sum(size for _, _, size in held))}")
            lines += [
                f"    {table.name}[{rows.start}:{rows.stop}{f':{rows.step}' * (rows.step > 1)}]"
                f"  {len(rows):,} x {table.dim}  {_bytes(size)}"
                for table, rows, size in held
            ]
        return "\n".join(lines)

    def _routing(self, table: PlacedTable, allow_id_dropping: bool) -> TableRouting:
        config = table.config
        readers = [each for each in self.features if each.table is config]
        features = tuple((each.name, each.max_sequence_length) for each in readers)
        cuts = tuple((each.name, Cut(each.keep, each.count_padding)) for each in readers)
        own = config.allow_id_dropping
        may_drop = allow_id_dropping if own is None else own
        check_choice("allow_id_dropping", may_drop, (False, True))
        capacity = config.max_ids_per_partition
        routing = table.name, table.layout, config.combiner, features, capacity, may_drop
        return TableRouting(
            *routing, None if table.ids is None else table.ids.digest, table.ids, cuts
        )


def _row_bytes(config: TableConfig, optimizer: Optimizer | None) -> int:
    """Of one row with its slots."""
    slots, narrow = (len(optimizer.slots), len(optimizer.row_slots)) if optimizer else (0, 0)
    return 4 * (config.dim * (1 + slots - narrow) + narrow)


def _distinct_tables(features: tuple[FeatureConfig, ...]) -> list[TableConfig]:
    if not features or not all(isinstance(feature, FeatureConfig) for feature in features):
        raise TypeError(f"features must be one or more FeatureConfig, got {features!r}.")
    tables: dict[str, TableConfig] = {}
    names: set[str] = set()
    for feature in features:
        if feature.name in names:
            raise ValueError(f"Two features are named {feature.name!r}. Rename one.")
        names.add(feature.name)
        if tables.setdefault(feature.table.name, feature.table) is not feature.table:
            raise ValueError(
                f"Two tables are named {feature.table.name!r}. Rename one, or to share the table, "
                "give both features the same TableConfig object."
            )
    return list(tables.values())


def _bytes(size: int) -> str:
    return f"{size} B" if size < 1000 else str(tqdm.format_sizeof(size, "B"))
