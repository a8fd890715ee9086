"""Small pipelines that between them call every kernel. `merlin-loader warm` runs this file.

A kernel is compiled for the types of its arguments, and only a real call is sure to have those.
"""

import importlib.util
import json
import tempfile
from pathlib import Path
from typing import Any

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from merlin.loader import Dataset, LoaderBase, Workflow, col, ops
from merlin.loader.sharded import Adagrad, FeatureConfig, ShardedEmbedding, TableConfig

_ROWS, _ITEMS = 2000, 300


def _log() -> pa.Table:
    rng = np.random.default_rng(0)
    items = rng.integers(0, _ITEMS, _ROWS)
    numbers = {kind: items.astype(kind) for kind in ("int32", "int64", "float32", "float64")}
    gaps = {f"some_{kind}": pa.array(one, mask=items < 9) for kind, one in numbers.items()}
    return pa.table(
        {
            "user": rng.integers(0, 40, _ROWS),
            "time": rng.permutation(_ROWS),
            "label": items % 2,
            "item": items,
            "word": items.astype(str),
            "items": [list(range(item % 5)) for item in items],
            "words": [["a longer word"] * (item % 5) for item in items],
            "gaps": [[1, None][: item % 3] for item in items],
            "some_word": pa.array(items.astype(str), mask=items < 9),
            **numbers,
            **gaps,
        }
    )


def _read(data: Dataset, graph: Any = None, **options: Any) -> None:
    """In order and shuffled, and then as a request."""
    workflow = None if graph is None else Workflow(graph).fit(data)
    for shuffle in False, True:
        with LoaderBase(
            data, 100, shuffle, transforms=workflow, global_size=1, **options
        ) as loader:
            list(loader)
    if workflow is not None:
        request = _log()[:2].to_pydict() | {"item_history": [[1], []]}
        workflow.transform(request)


def _operators(data: Dataset) -> None:
    numbers = [name for name in data.schema.column_names if name[-2:] in ("32", "64")]
    ids = ["item", "word", "some_word", "items", "words", "gaps"]
    _read(data, numbers >> ops.Normalize())
    _read(data, numbers >> ops.FillMissing(0) >> ops.LogOp() >> ops.Normalize() >> ops.Stack("x"))
    _read(data, ids >> ops.Categorify() >> ops.Padding(3))
    _read(data, ids >> ops.HashBucket(7))
    for coding in ops.HashBucket(7), ops.Categorify():  # Arrow's bytes are read-only.
        Workflow(["word"] >> coding).fit(data).transform(_log())
    _read(data, ["items"] >> ops.ListSlice(3), max_tokens={"items": 64}, pad_last=True)
    for size in 8, 16, 32, 64:
        table = np.ones((_ITEMS, size), np.float32)
        vectors = ["item"] >> ops.EmbeddingOperator(table)
        _read(
            data, vectors + (["items"] >> ops.EmbeddingOperator(table, None, "y", combiner="sum"))
        )


def _parts_of_files(path: Path) -> None:
    """Large row groups are read in runs, and remote ones by other code."""
    fsspec.filesystem("memory").pipe("samples.parquet", path.read_bytes())
    for source in path, "memory://samples.parquet":
        _read(Dataset(source, columns=["item", "items"], cache_dir=path.parent), buffer_size="8KB")
    _read(Dataset(path, filters=[("item", ">", 9)], cache_dir=path.parent))
    _read(Dataset(path, cache_dir=path.parent).sample({0: 0.5}, by="label", redraw=True))


def _text(log: pa.Table, folder: Path) -> None:
    pyarrow.csv.write_csv(log.drop_columns(["items", "words", "gaps"]), folder / "log.csv")
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, log.to_pylist())))
    for name in "log.csv", "log.jsonl":
        _read(Dataset(folder / name, cache_dir=folder))


def _events(log: Dataset) -> None:
    order: dict[str, Any] = {"by": "user", "order_by": "time"}
    rows = log.k_core(["user", "item"], 2).with_history("item", length=5, **order)
    _read(log.head(99).with_history("item", length=5, events=log, **order))
    sums = {"sum": col("float32").sum(), "most": col("item").max()}
    rows = rows.with_aggregates(sums, window=9, **order)
    for part in rows.split_last(1, **order):
        _read(part, ["item", "item_history"] >> ops.Categorify() >> ops.Padding(5))


def _sharded_tables() -> None:
    for size, sharding in (8, "div"), (16, "mod"), (32, "mod"), (64, "mod"):
        features = [FeatureConfig("items", TableConfig("items", _ITEMS, size, sharding=sharding))]
        tables = ShardedEmbedding(features, optimizer=Adagrad(0.1), shards=2)
        routed = tables.preprocess({"items": [[3, 7], [], [7]]})
        tables.apply_gradients(routed, tables.lookup(routed))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        log, folder = _log(), Path(name)
        pq.write_table(log, path := folder / "log.parquet", data_page_size=512)
        _operators(data := Dataset(path, cache_dir=folder))
        _parts_of_files(path)
        _text(log, folder)
        _sharded_tables()
        if importlib.util.find_spec("duckdb"):
            _events(data)


if __name__ == "__main__":
    main()
