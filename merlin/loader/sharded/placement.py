"""The base of every engine: the tables, where their rows live, and the router that feeds them."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from merlin.loader.arguments import check_choice, check_integer
from merlin.loader.arrays import Array, to_numpy
from merlin.loader.kernels.memory import HostArray
from merlin.loader.kernels.normal import truncated_normal
from merlin.loader.sharded.configs import FeatureConfig, TableConfig, check_optimizer
from merlin.loader.sharded.layouts import Layout, lay_out
from merlin.loader.sharded.optimizers import Optimizer
from merlin.loader.sharded.routed import Routed
from merlin.loader.sharded.router import Destination, Router

WEIGHTS = "weights"
_BLOCK_BYTES = 1 << 22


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
    def array_names(self) -> list[str]:
        """The weights, then the slots in the order that the optimizer takes them."""
        return [WEIGHTS, *(self.optimizer.slots if self.optimizer else ())]

    def blocks(self, rows: range) -> Iterator[slice]:
        """Positions in `rows`, a few megabytes at a time."""
        size = max(1, _BLOCK_BYTES // (4 * self.dim))
        return (slice(start, min(start + size, len(rows))) for start in range(0, len(rows), size))

    def fill(self, out: HostArray, array_name: str, shard: int, source: "Source") -> None:
        """Write one array of a shard into the first rows of `out`, a block at a time."""
        rows = self.layout.rows(shard)
        for block in self.blocks(rows):
            out[block] = source(self, array_name, rows[block])

    def collect(self, shards: Iterable[tuple[int, Array]]) -> HostArray:
        """One whole array, from each shard's number and an array that starts with its rows."""
        whole = np.empty((self.layout.size, self.dim), np.float32)
        for shard, array in shards:
            rows = self.layout.rows(shard)
            whole[rows.start : rows.stop : rows.step] = to_numpy(array[: len(rows)])
        return whole


Source = Callable[[PlacedTable, str, range], HostArray]
"""Gives some rows of a table's weights or of a slot: `initial_values`, or a checkpoint's `read`."""


def initial_values(table: PlacedTable, array_name: str, rows: range) -> HostArray:
    """The `Source` of a new table. A row's values do not depend on which others are asked for."""
    given, shape = table.config.initializer, (len(rows), table.dim)
    if table.optimizer and array_name != WEIGHTS:
        given = table.optimizer.slots[array_name]
    if given is None:
        digest = hashlib.sha256(f"{table.seed} {table.name}".encode()).digest()
        return truncated_normal(rows, table.dim, table.dim**-0.5, int.from_bytes(digest[:8]))
    if isinstance(given, Real):
        return np.full(shape, given, np.float32)
    if callable(given):
        values = to_numpy(given(np.arange(rows.start, rows.stop, rows.step)))
    else:
        values = to_numpy(given[rows.start : rows.stop : rows.step])
    if values.shape != shape:
        raise ValueError(
            f"The initializer of table {table.name!r} was given {len(rows)} row numbers, and must "
            f"return an array of shape {shape}, not {values.shape}."
        )
    return values.astype(np.float32)


class Placement:
    """Everything about sharded tables that is the same on every engine. It holds no weights.

    An engine keeps one as `_placement`, and adds the arrays, the exchange and the arithmetic.
    `slices` and `padded` are the `Router`'s.
    """

    def __init__(
        self,
        features: Iterable[FeatureConfig],
        optimizer: Optimizer | None,
        *,
        shards: int,
        slices: int,
        seed: int = 0,
        allow_id_dropping: bool = False,
        padded: bool = False,
    ) -> None:
        check_optimizer(optimizer)
        self.features = tuple(features)
        self.shards = check_integer("shards", shards, 1)
        configs = _distinct_tables(self.features)
        optimizers = [config.optimizer or optimizer for config in configs]
        row_bytes = [
            4 * config.dim * (1 + len(own.slots if own else ()))
            for config, own in zip(configs, optimizers, strict=True)
        ]
        layouts = lay_out(configs, row_bytes, self.shards)
        self.tables = {
            config.name: PlacedTable(config, layout, own, seed)
            for config, layout, own in zip(configs, layouts, optimizers, strict=True)
        }
        destinations = (self._destination(one, allow_id_dropping) for one in self.tables.values())
        self.router = Router(tuple(destinations), slices, padded)

    def table(self, name: str) -> PlacedTable:
        if name not in self.tables:
            raise KeyError(f"There is no table {name!r}, only {list(self.tables)}.")
        return self.tables[name]

    def trained_tables(self, routed: Routed, gradients: Mapping[str, Any]) -> list[PlacedTable]:
        """The tables that have an optimizer, once `gradients` prove to fit their activations."""
        tables = [table for table in self.tables.values() if table.optimizer]
        if not tables:
            raise ValueError("No table has an optimizer. Pass one, such as optimizer=Adagrad(0.1).")
        names = self.router.feature_names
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
                (table, rows, 4 * len(rows) * table.dim * len(table.array_names))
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

    def _destination(self, table: PlacedTable, allow_id_dropping: bool) -> Destination:
        config = table.config
        features = tuple(
            (each.name, each.max_sequence_length) for each in self.features if each.table is config
        )
        own = config.allow_id_dropping
        may_drop = allow_id_dropping if own is None else own
        check_choice("allow_id_dropping", may_drop, (False, True))
        return Destination(
            config.name,
            table.layout,
            config.combiner,
            features,
            config.max_ids_per_partition,
            may_drop,
        )


class Engine(Protocol):
    """Any engine's sharded tables."""

    _placement: Placement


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
