"""Routes ids to sharded tables ahead of the training step."""

from collections.abc import Mapping

from merlin.loader.columns import Batch, on_device
from merlin.loader.graph import ColumnSelector, Operator
from merlin.loader.schema import Schema
from merlin.loader.sharded.placement import Engine


class Preprocess(Operator):
    """Runs `sharded.preprocess` on the loader's threads; the result arrives as `features[name]`.

    Each feature's ids are the column of its name, and `weights` maps features to the columns that
    hold their weights. The columns pass through.
    """

    _rowwise = False

    def __init__(
        self, sharded: Engine, name: str = "routed", *, weights: Mapping[str, str] | None = None
    ) -> None:
        if not hasattr(sharded, "_placement"):
            raise TypeError(f"Preprocess takes a ShardedEmbedding, got {type(sharded).__name__}.")
        weights = {} if weights is None else weights
        if not isinstance(weights, Mapping) or not all(
            isinstance(c, str) for c in weights.values()
        ):
            raise TypeError(f"weights must map feature names to column names, got {weights!r}.")
        self.name, self._weights = name, dict(weights)
        # The router holds no weights, so a pickled loader does not carry the tables.
        self._router = sharded._placement.router
        self.dependencies = [*self._router.feature_names, *self._weights.values()]

    def compute_output_schema(self, input_schema: Schema, col_selector: ColumnSelector) -> Schema:
        if self.name in input_schema:
            raise ValueError(f"There is already a column {self.name!r}; choose another name.")
        for column in input_schema.select_by_name(self._router.feature_names):
            if column.dtype is not None and column.dtype.kind not in "iu":
                raise TypeError(
                    f"Column {column.name!r} is {column.dtype}, but sharded tables take integer "
                    "row numbers. Encode or hash the ids first."
                )
        return input_schema

    def transform(self, col_selector: ColumnSelector, batch: Batch) -> Batch:
        if self.name in batch.extras:
            raise ValueError(f"The batch already has a result {self.name!r}; choose another name.")
        inputs = {name: on_device.to_host(batch[name]) for name in self.dependencies}
        routed = self._router.route(inputs, self._weights)
        return Batch._of(batch._columns, batch.num_rows, extras={self.name: routed})

    def __repr__(self) -> str:
        return f"Preprocess({self._router.feature_names} -> {self.name!r})"
