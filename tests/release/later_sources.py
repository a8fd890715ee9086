"""The data sets whose loader states commit 3de99fc pinned, with files in stored/3de99fc-states.

Run as a program, this made those files. They stand for what users have stored, so never make them
again with later code:

    git worktree add ../release 3de99fc
    PYTHONPATH=../release python tests/release/later_sources.py
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import merlin.loader
from merlin.loader import Dataset, LoaderBase, Workflow, ops

STORED = Path(__file__).parent / "stored" / "3de99fc-states"
ROWS = 120


def log(start=0, stop=ROWS):
    rows = np.arange(start, stop)
    return pa.table(
        {
            "row": rows,
            "user": rows * 5 % 7,
            "item": rows * rows % 31,
            "time": rows * 37 % 101,
            "price": rows % 17 / 4,
            "city": [["Oslo", "Lima", "Pune"][row % 3] for row in rows],
        }
    )


def _log(folder, name="log.parquet", **options):
    return Dataset(STORED / name, cache_dir=folder, **options)


def _delta(name, **options):
    pytest.importorskip("deltalake")
    return Dataset(STORED / name, **options)


def _iceberg(**options):
    pytest.importorskip("pyiceberg")
    with contextlib.chdir(STORED):  # Its paths are relative, so that it can be moved.
        return Dataset(str(max(Path("iceberg").rglob("*.metadata.json"))), **options)


def _orc(_):
    pytest.importorskip("pyarrow.orc")
    return Dataset(STORED / "log.orc")


def _history(dataset):
    return dataset.with_history(["item", "city"], "user", "time", 3)


def _transformed(folder):
    graph = ["row"] + (["city"] >> ops.Categorify()) + (["price"] >> ops.Normalize())
    return Workflow(graph).fit_transform(_log(folder))


CHEAP = [("price", "<", 3)]
SOURCES = {
    "small groups": lambda tmp: _log(tmp, "small.parquet", columns=["row"]),
    "large groups": lambda tmp: _log(tmp, "large.parquet"),
    "large groups, filtered": lambda tmp: _log(tmp, "large.parquet", filters=CHEAP),
    "large groups, in memory": lambda _: Dataset(log()),
    "delta": lambda _: _delta("delta"),
    "delta, first version": lambda _: _delta("delta", version=0),
    "delta, filtered": lambda _: _delta("delta", filters=[("city", "!=", "Lima"), *CHEAP]),
    "delta, with an added column": lambda _: _delta("delta-added"),
    "iceberg": lambda _: _iceberg(),
    "iceberg, filtered": lambda _: _iceberg(filters=[("city", "!=", "Lima"), *CHEAP]),
    "orc": _orc,
    "split_last, rest": lambda tmp: _log(tmp).split_last(4, "user", "time")[0],
    "split_last, last": lambda tmp: _log(tmp).split_last(4, "user", "time")[1],
    "split by key": lambda tmp: _log(tmp).split([0.7, 0.3], seed=2, by="item")[0],
    "k_core": lambda tmp: _log(tmp).k_core(["item"], 8),
    "with_history": lambda tmp: _history(_log(tmp)),
    "with_history, split_last": lambda tmp: _history(_log(tmp)).split_last(2, "user", "time")[0],
    "with_history, split": lambda tmp: _history(_log(tmp)).split([0.8, 0.2], seed=1, blind=True)[0],
    "sample": lambda tmp: _log(tmp).sample(0.5, seed=4),
    "sample, weighted": lambda tmp: _log(tmp).sample({"Oslo": 0.25}, by="city", weight="weight"),
    "sample, redrawn": lambda tmp: _log(tmp).sample(0.5, weight="weight", redraw=True),
    "joined": lambda tmp: Dataset([_log(tmp).head(50), Dataset(log(ROWS, 160))]),
    "workflow": _transformed,
}


def loader(dataset, batch_size=8, **options):
    """The buffer is small, so that the order depends on the groups and on the size of a row."""
    settings = {"shuffle": True, "seed": 11, "buffer_size": 1_000, "num_threads": 1}
    return LoaderBase(dataset, batch_size, **settings, **options)


def rows(steps):
    return [row for features, _ in steps for row in features["row"].to_list()]


def second_rank(dataset, state):
    """The rest of the epoch for the second of two ranks, in other batches."""
    with loader(dataset, 3, global_size=2, global_rank=1, pad_last=True) as resized:
        resized.load_state_dict(state)
        return rows(resized)


def _write_data():
    import deltalake
    import pyarrow.orc
    from pyiceberg.catalog.sql import SqlCatalog

    for name, size in {"small": 3, "log": 20, "large": 70}.items():
        pq.write_table(log().select(["row"]) if size == 3 else log(), f"{name}.parquet", size)
    pyarrow.orc.write_table(log(), "log.orc", batch_size=40, stripe_size=1)
    for part in log(0, 70), log(70):
        deltalake.write_deltalake("delta", part, mode="append", partition_by="city")
    deltalake.DeltaTable("delta").delete("row < 10")
    deltalake.write_deltalake("delta-added", log(0, 70).drop_columns("price"))
    deltalake.write_deltalake("delta-added", log(70), mode="append", schema_mode="merge")
    catalog = SqlCatalog("pinned", uri="sqlite:///:memory:", warehouse="iceberg")
    catalog.create_namespace("shop")
    table = catalog.create_table("shop.log", log().schema)
    with table.update_spec() as spec:
        spec.add_identity("city")
    table.append(log(0, 70))
    table.append(log(70))


def _pin(dataset):
    original = loader(dataset)
    original.set_epoch(1)
    steps = iter(original)
    seen, state = rows([next(steps), next(steps)]), original.state_dict()
    rest, following, resized = rows(steps), rows(original), second_rank(dataset, state)
    return {"state": state, "seen": seen, "rest": rest, "next epoch": following, "resized": resized}


if __name__ == "__main__":
    if (Path(merlin.loader.__file__).parents[2] / "tests/release" / Path(__file__).name).exists():
        sys.exit("This is later code. Put the release on PYTHONPATH.")
    STORED.mkdir()
    with contextlib.chdir(STORED):
        _write_data()
    lines = []
    for name, source in SOURCES.items():
        with tempfile.TemporaryDirectory() as folder:
            lines.append(f"{json.dumps(name)}: {json.dumps(_pin(source(Path(folder))))}")
    (STORED / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
