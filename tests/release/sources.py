"""The data sets whose loader states are pinned. Their files are in stored/data."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase

STORED = Path(__file__).parent / "stored"
DATA = STORED / "data"
ROWS = 120


def table():
    rows = np.arange(ROWS)
    return pa.table(
        {
            "row": rows,
            "price": rows % 17 / 4,
            "city": [["Oslo", "Lima", "Pune"][row % 3] for row in rows],
            "seen": [list(range(row % 4)) for row in rows],
        }
    )


def _dask(read):
    return Dataset(read(pytest.importorskip("dask.dataframe")))


def _frame():
    pytest.importorskip("pandas")
    return table().select(["row", "price"]).to_pandas()


def _long_text(folder):
    """Long enough to be cut into several groups."""
    path = folder / "long.csv"
    with path.open("w") as file:
        file.write("row,note\n")
        file.writelines(f"{row},{'n' * (40_000 + row)}\n" for row in range(3_000))
    return Dataset(path, cache_dir=folder, columns=["row"])


def _parquet(**options):
    return Dataset(DATA / "parts", **options)


CHEAP = [("price", "<", 3)]
SOURCES = {
    "parquet": lambda _: _parquet(),
    "parquet, some columns": lambda _: _parquet(columns=["row"], dtypes={"row": "int32"}),
    "csv": lambda tmp: Dataset(DATA / "rows.csv", cache_dir=tmp),
    "csv, several files": lambda tmp: Dataset(DATA / "days", cache_dir=tmp),
    "csv, filtered": lambda tmp: Dataset(DATA / "rows.csv", cache_dir=tmp, filters=CHEAP),
    "csv, several groups": _long_text,
    "tsv, compressed": lambda tmp: Dataset(
        DATA / "rows.tsv.gz", cache_dir=tmp, list_sep={"seen": "|"}, dtypes={"price": "float32"}
    ),
    "jsonl": lambda tmp: Dataset(DATA / "rows.jsonl", cache_dir=tmp),
    "ipc file": lambda _: Dataset(DATA / "rows.arrow"),
    "ipc stream": lambda _: Dataset(DATA / "stream.arrow"),
    "hive": lambda _: Dataset(DATA / "hive"),
    "hive, filtered by partition": lambda _: Dataset(DATA / "hive", filters=[("day", "==", 2)]),
    "hive, filtered by both": lambda _: Dataset(
        DATA / "hive", filters=[("city", "!=", "Lima"), *CHEAP]
    ),
    "filtered": lambda _: _parquet(filters=CHEAP),
    "filtered, whole groups": lambda _: _parquet(filters=[("row", ">=", 45)]),
    "filtered, alternatives": lambda _: _parquet(filters=[[("city", "in", ["Oslo"])], CHEAP]),
    "split, first part": lambda _: _parquet().split([0.6, 0.4], seed=3)[0],
    "split, last part": lambda _: _parquet().split([0.6, 0.4], seed=3)[1],
    "head": lambda _: _parquet().head(70),
    "filtered, split and cut": lambda _: _parquet(filters=CHEAP).split([0.8, 0.2])[0].head(50),
    "arrow table": lambda _: Dataset(pq.read_table(DATA / "parts" / "0.parquet")),
    "arrow table, split": lambda _: Dataset(table()).split([0.5, 0.5], seed=1)[1],
    "arrays": lambda _: Dataset({"row": np.arange(ROWS), "vector": np.ones((ROWS, 3), "f4")}),
    "pandas": lambda _: Dataset(_frame()),
    "dask": lambda _: _dask(lambda dd: dd.from_pandas(_frame(), chunksize=25)),
    "dask, computed": lambda _: _dask(
        lambda dd: dd.from_pandas(_frame(), chunksize=25).query("price < 3")
    ),
}


def loader(dataset):
    """The buffer is small, so that the order depends on the groups and on the size of a row."""
    return LoaderBase(dataset, 8, shuffle=True, seed=11, buffer_size=2_000, num_threads=1)


def rows(steps):
    """The first rows, which are all of them but for the long text."""
    return [row for features, _ in steps for row in features["row"].to_list()][:ROWS]
