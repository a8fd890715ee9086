"""Random event logs, and random graphs of built-in operators with their default arguments."""

import datetime as dt

import numpy as np
import pyarrow as pa

from merlin.loader import ColumnSelector, Dataset, LoaderBase, ops
from tests.graph.running import with_nulls

IDS = 12
LISTED = ["item", "price", "y"]
START = dt.datetime(2024, 1, 1)
TYPES = pa.schema(
    {
        "row": pa.int64(),
        "user": pa.int64(),
        "time": pa.timestamp("s"),
        "item": pa.int64(),
        "city": pa.string(),
        "price": pa.float64(),
        "views": pa.int32(),
        "tags": pa.list_(pa.int64()),
        "y": pa.int64(),
    }
)
KINDS = {
    "user": "id",
    "item": "id",
    "tags": "id",
    "item_history": "id",
    "city": "text",
    "price": "number",
    "views": "number",
    "price_history": "number",
    "y_history": "number",
    "time": "time",
}
LISTS = {"tags", "item_history", "price_history", "y_history"}


def event(rng, row):
    def holed(value):
        return None if rng.random() < 0.15 else value

    return {
        "row": row,
        "user": int(rng.integers(4)),
        "time": START + dt.timedelta(hours=7 * int(rng.integers(25))),  # With ties.
        "item": holed(int(rng.integers(IDS))),
        "city": holed(str(rng.choice(["Lima", "Oslo", "Pune"]))),
        "price": holed(float(rng.integers(1, 400) / 4)),
        "views": holed(int(rng.integers(50))),
        "tags": [holed(int(tag)) for tag in rng.integers(IDS, size=rng.integers(6))],
        "y": int(rng.integers(2)),
    }


def random_log(rng):
    return [event(rng, row) for row in range(rng.integers(40, 70))]


def with_histories(events, length, cache, **options):
    log = Dataset(pa.Table.from_pylist(events, TYPES), targets="y", cache_dir=cache, **options)
    return log.with_history(LISTED, "user", "time", length)


def whole_history(events, of):
    earlier = [each for each in events if each["user"] == of["user"] and each["time"] < of["time"]]
    earlier.sort(key=lambda each: each["time"])
    return {f"{name}_history": [each[name] for each in earlier] for name in LISTED}


def features_by_row(rows, workflow):
    """For each output, its value in each `row`: as it is held, and with None where not valid."""
    features, _ = LoaderBase(rows, 1000, transforms=workflow).peek()
    order = np.argsort(features["row"].values)
    return {name: both_ways(column.take(order)) for name, column in features.items()}


def both_ways(column):
    return list(zip(column.to_list(), with_nulls(column), strict=True))


def random_graph(rng, between=None):
    """`between(node)` may add an operator after each of ours. It draws nothing from `rng`."""
    branches = [_branch(rng, f"_{number}", between or (lambda node: node)) for number in range(5)]
    return sum(branches, ColumnSelector("row"))


def _branch(rng, ending, between):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    others = [name for name in KINDS if name not in ("price", "views", "user")]
    scalars = ColumnSelector("*") - [*others, "row"]
    node, kind, is_list = pick(
        *((ColumnSelector(name), kind, name in LISTS) for name, kind in KINDS.items()),
        (["item", "item_history"] >> ops.Categorify(), "codes", True),
        (["user", "item_history"] >> ops.HashedCross(IDS - 1), "id", True),
        (["price_history", "y_history"] >> ops.Stack("pair"), "vector", True),
        (scalars >> ops.Stack("all"), "vector", False),
        (scalars >> ops.Normalize() >> ops.Stack("all"), "vector", False),
    )
    is_padded = False
    for _ in range(rng.integers(1, 5)):
        node, steps = between(node), _steps(rng, kind, is_padded)
        if is_list and not is_padded:
            size = int(rng.integers(1, 7))
            steps += 2 * [(ops.Padding(size), kind), (ops.ListSlice(pick(size, -size)), kind)]
        if not steps:
            break
        operator, kind = pick(*steps)
        node >>= operator
        is_padded |= isinstance(operator, ops.Padding)
        if isinstance(operator, ops.EmbeddingOperator):
            node, is_list = node["embeddings"], False
    return between(node) >> ops.Rename(postfix=ending)


def _steps(rng, kind, is_padded):
    """The operators that can take a column of this kind, each with the kind that it gives."""
    table = rng.integers(1, 9, (IDS + 1, 2)).astype("float32")
    coders = [(ops.Categorify(), "codes"), (ops.HashBucket(IDS - 1), "codes")]
    coders += [(ops.CountEncoding(), "number"), (ops.TargetEncoding("y", fold_by="row"), "number")]
    lookups = [(ops.EmbeddingOperator(table, combiner=how), "vector") for how in (None, "mean")]
    fills = [] if is_padded else [(ops.FillMissing(), kind), (ops.FillMedian(), kind)]
    return {
        "id": [*coders, *lookups, *fills[:1]],
        "text": coders,
        "time": [(ops.TimeParts("hour"), "codes")],
        "number": [
            *fills,
            (ops.Cast("float32"), kind),
            (ops.Clip(0, 30), kind),
            (ops.LogOp(), kind),
            (ops.Normalize(), "vector"),
            (ops.NormalizeMinMax(), kind),
            (ops.Bucketize(quantiles=4), "codes"),
        ],
    }.get(kind, [])
