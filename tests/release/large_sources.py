"""Data sets so large that the package cuts them into groups, with states that 3de99fc pinned.

Run as a program, this made stored/3de99fc-states/large.json. Never make it again with later code:

    git worktree add ../release 3de99fc
    PYTHONPATH=../release python tests/release/large_sources.py
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import merlin.loader
from merlin.loader import Dataset, LoaderBase

PINNED = Path(__file__).parent / "stored" / "3de99fc-states" / "large.json"


def _log(folder, rows, users, width=0):
    row = np.arange(rows)
    wide = {"vector": np.zeros((rows, width), np.float32)} if width else {}
    return Dataset({"row": row, "user": row % users, "time": -row, **wide}, cache_dir=folder)


def _history(log, length):
    pytest.importorskip("duckdb")
    return log.with_history("row", "user", "time", length)


def _text(folder):
    (folder / "rows.csv").write_text("row\n" + "".join(f"{row}\n" for row in range(70_000)))
    return Dataset(folder / "rows.csv", cache_dir=folder)


SOURCES = {
    "many rows in memory": lambda tmp: _log(tmp, 70_000, 10),
    "wide rows in memory": lambda tmp: _log(tmp, 140, 10, width=2**15),
    "many rows of text": _text,
    "many events": lambda tmp: _history(_log(tmp, 2**19 + 1, 1_000), 1),
    "wide events": lambda tmp: _history(_log(tmp, 140, 10, width=2**15), 1),
    "long histories": lambda tmp: _history(_log(tmp, 20_000, 1), 20_000),
}


def loader(dataset):
    dataset.schema = dataset.schema[["row"]]
    return LoaderBase(dataset, 8, shuffle=True, seed=11, buffer_size=1_000, num_threads=1)


def next_rows(loader):
    return next(loader)[0]["row"].to_list()


if __name__ == "__main__":
    if (Path(merlin.loader.__file__).parents[2] / "tests/release" / Path(__file__).name).exists():
        sys.exit("This is later code. Put the release on PYTHONPATH.")
    lines = []
    for name, source in SOURCES.items():
        with tempfile.TemporaryDirectory() as folder, loader(source(Path(folder))) as original:
            next_rows(original)
            pinned = {"state": original.state_dict(), "next": next_rows(original)}
        lines.append(f"{json.dumps(name)}: {json.dumps(pinned)}")
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
