"""Routes ids to sharded tables ahead of the training step."""

from collections.abc import Iterable, Mapping

from merlin.loader.columns import Batch, Column
from merlin.loader.columns.backends import to_host
from merlin.loader.graph import BoundSelector, BuiltinOperator, OperatorTraits
from merlin.loader.ops.schemas import keeps_last
from merlin.loader.program import Emit, Step, Value
from merlin.loader.program.values import by_name
from merlin.loader.schema import ColumnSchema
from merlin.loader.sharded.engine import Engine, router_of
from merlin.loader.sharded.routing.router import Router, TableRouting


class Preprocess(BuiltinOperator, builtin=True):
    """Routes each batch's ids for sharded tables, on the loader's threads.

    Each feature's ids are the column of its name. The columns pass through.

    Args:
        sharded: the tables, on any engine. Only their routing is kept, never their weights.
        name: the result of `sharded.preprocess` arrives as `features[name]`.
        weights: by feature, the column that holds a weight for each of its ids.
        features: the names of the features to route; by default all.

    Examples:
        >>> from merlin.loader import LoaderBase, ops
        >>> from merlin.loader.sharded import FeatureConfig, ShardedEmbedding, TableConfig
        >>> tables = ShardedEmbedding([FeatureConfig("watched", TableConfig("video", 10, 4))])
        >>> loader = LoaderBase({"watched": [[3, 7], []]}, 2, transforms=[ops.Preprocess(tables)])
        >>> features, _ = loader.peek()
        >>> tables.lookup(features["routed"])["watched"].shape
        (2, 4)
    """

    traits = OperatorTraits(rowwise=False)

    def __init__(
        self,
        sharded: Engine | Router,
        name: str = "routed",
        *,
        weights: Mapping[str, str] | None = None,
        features: Iterable[str] | None = None,
    ) -> None:
        # The router holds no weights, so neither this operator nor its pickle carries the tables.
        self._router = sharded if isinstance(sharded, Router) else router_of(sharded)
        named = {} if weights is None else weights
        if not isinstance(named, Mapping) or not all(isinstance(c, str) for c in named.values()):
            raise TypeError(f"weights must map feature names to column names, got {weights!r}.")
        self.name, self._weights = name, dict(named)
        self._features = self._router.select(features)
        if unknown := [key for key in named if key not in self._features]:
            raise ValueError(f"There are weights for {unknown}, not among {self._features}.")
        lengths = dict(feature for table in self._router.tables for feature in table.features)
        self._sequences = [name for name in self._features if lengths[name]]
        self.dependencies = [*self._features, *self._weights.values()]
        super().__init__(
            sharded=self._router,
            name=name,
            weights=self._weights or None,
            features=None if features is None else self._features,
        )

    def lower(
        self, selector: BoundSelector, columns: Mapping[str, Value], emit: Emit
    ) -> Mapping[str, Value]:
        if self.name in columns:
            raise ValueError(f"There is already a column {self.name!r}; choose another name.")
        for table in self._router.tables:
            names = [name for name, _ in table.features if name in self._features]
            for column in selector.schema.select_by_name(names):
                _check_ids(column, table)
        emit.extra(self.name, self, [columns[name] for name in dict.fromkeys(self.dependencies)])
        return columns

    def evaluate(self, step: Step, rows: Batch, *columns: Column) -> list[Column]:
        if self.name in rows.extras:
            raise ValueError(f"The batch already has a result {self.name!r}; choose another name.")
        described = by_name(*step.reads)
        inputs = dict(zip(described, map(to_host, columns), strict=True))
        keep = {
            name: "last" if keeps_last(described[name].schema, None) else "first"
            for name in self._sequences
        }
        rows.extras[self.name] = self._router.route(inputs, self._weights, self._features, keep)
        return []

    def __repr__(self) -> str:
        return f"Preprocess({self._features} -> {self.name!r})"


def _check_ids(column: ColumnSchema, table: TableRouting) -> None:
    if table.ids is not None:
        if column.facts.is_coded:
            raise ValueError(
                f"Column {column.name!r} holds the codes of Categorify, but table {table.name!r} "
                "has ids=, so it takes the raw ids. Leave the column out of Categorify."
            )
        table.ids.index.check(column)
    elif column.dtype is not None and column.dtype.kind not in "iu":
        raise TypeError(
            f"Column {column.name!r} is {column.dtype}, but table {table.name!r} takes integer row "
            "numbers. Give the table its ids=, or encode or hash the ids first."
        )
