"""Views and clicks in 3 windows for each of 2 keys, beside Polars and DuckDB.

Each contender reads the same Parquet log, and leaves all its rows with the 12 new columns on disk,
ready for a loader. Each runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.events import GROUP_ROWS, megabytes, timed
from benchmarks.measure import alone
from merlin.loader import Dataset, col, count

KEYS = ("user", "item")
WINDOWS = {"1h": 3600, "1d": 86400, "7d": 7 * 86400}
START, SECONDS = 1_700_000_000, 30 * 86400


def write_log(folder, events):
    """30 days in order, in whole seconds. The top user has 1% of 50M events, and the item 2%."""
    rng = np.random.default_rng(0)
    (folder / "log").mkdir()
    for number, first in enumerate(range(0, events, 10**6)):
        rows = min(10**6, events - first)
        columns = {
            "user": (rng.random(rows) ** 3 * (events // 50)).astype(np.int64),
            "item": (rng.random(rows) ** 3 * 100_000).astype(np.int64),
            "time": START + np.arange(first, first + rows) * SECONDS // events,
            "click": (rng.random(rows) < 0.1).astype(np.int8),
        }
        pq.write_table(pa.table(columns), folder / "log" / f"{number:04}.parquet", GROUP_ROWS)


def ours(folder, _):
    rows = Dataset(folder / "log", cache_dir=folder / "ours")
    for key in KEYS:
        columns = {f"{key}_views": count(), f"{key}_clicks": col("click").sum()}
        rows = rows.with_aggregates(columns, key, "time", window=WINDOWS)
    return rows


def duckdb_windows(folder, _):
    """A frame that ends a second before its row leaves the ties out.

    Running totals with as-of joins are no quicker.
    """
    import duckdb

    columns = [
        f"""count(*) OVER {key}_{name} AS {key}_views_{name},
        coalesce(sum(click) OVER {key}_{name}, 0)::BIGINT AS {key}_clicks_{name}"""
        for key in KEYS
        for name in WINDOWS
    ]
    frames = [
        f"""{key}_{name} AS (
        PARTITION BY {key} ORDER BY time RANGE BETWEEN {window} PRECEDING AND 1 PRECEDING)"""
        for key in KEYS
        for name, window in WINDOWS.items()
    ]
    connection = duckdb.connect(config={"temp_directory": str(folder / "spill")})
    connection.execute("SET preserve_insertion_order = false; SET enable_progress_bar = false")
    connection.read_parquet(f"{folder}/log/*.parquet").create_view("log")
    rows = connection.sql(f"SELECT *, {', '.join(columns)} FROM log WINDOW {', '.join(frames)}")
    rows.write_parquet(_output(folder, "duckdb", "parquet"), row_group_size=GROUP_ROWS)


def polars_windows(folder, _):
    """As its guide has it: rolling sums within each key, of a log that is in time order."""
    import polars as pl

    values = {"views": pl.col("click").is_not_null(), "clicks": pl.col("click")}
    columns = {
        f"{key}_{what}_{name}": value.cast(pl.Int32)
        .rolling_sum_by("time", f"{window}i", closed="left")
        .over(key)
        .fill_null(0)
        for key in KEYS
        for name, window in WINDOWS.items()
        for what, value in values.items()
    }
    _write(pl.read_parquet(folder / "log").with_columns(**columns), folder, "polars")


def polars_by_hand(folder, _):
    """Quicker, but only for small integer keys and times, and for sums of integers.

    Key and time become one number to sort by, and a window is a difference of running totals.
    """
    import polars as pl

    rows = pl.read_parquet(folder / "log")
    for key in KEYS:
        rows = rows.with_columns(place=pl.col(key) * 2**32 + pl.col("time")).sort("place")
        place, click = pl.col("place"), pl.col("click")
        rows = rows.rechunk().with_columns(
            total=click.cast(pl.Int32).cum_sum() - click,
            stop=place.search_sorted(place, "left"),
            **{name: place.search_sorted(place - size, "left") for name, size in WINDOWS.items()},
        )
        total, columns = pl.col("total"), {}
        for name in WINDOWS:
            columns[f"{key}_views_{name}"] = pl.col("stop") - pl.col(name)
            columns[f"{key}_clicks_{name}"] = total.gather("stop") - total.gather(name)
        rows = rows.with_columns(**columns).drop("place", "total", "stop", *WINDOWS)
    _write(rows, folder, "polars_by_hand")


def _write(frame, folder, name):
    """Arrow's own format is the quickest that a loader reads."""
    frame.write_ipc(_output(folder, name, "arrow"))


def _output(folder, name, suffix):
    (folder / name).mkdir()
    return str(folder / name / f"rows.{suffix}")


STEPS = {
    "ours": ours,
    "polars": polars_windows,
    "polars_by_hand": polars_by_hand,
    "duckdb": duckdb_windows,
}


def checksums(folder, name):
    """For each column, a sum that any order gives if every value is in its right row."""
    data = ours(folder, 0) if name == "ours" else Dataset(folder / name)
    names, sums = sorted(data.schema.column_names), 0
    for batch in pa.RecordBatchReader.from_stream(data):
        values = np.array([batch[one].to_numpy() for one in names], np.uint64)
        user, item, time = (values[names.index(one)] for one in (*KEYS, "time"))
        sums = sums + values @ (user * item + time)
    return tuple(zip(names, sums.tolist(), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=50_000_000, help="50 for each user")
    parser.add_argument("--peers", nargs="*", choices=list(STEPS)[1:], default=list(STEPS)[1:])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, sums = Path(scratch), set()
        write_log(folder, options.events)
        # Compiling is paid once for each install, so it is left out.
        (folder / "few").mkdir()
        write_log(folder / "few", 100_000)
        ours(folder / "few", 100_000)
        print("| | time | CPU time | peak memory | disk |\n|---|--:|--:|--:|--:|")
        for name in "ours", *options.peers:
            wall, cpu, peak = alone(timed, STEPS[name], folder, options.events)
            print(
                f"| {name} | {wall:.1f} s | {cpu:.1f} s | {peak / 1e6:,.0f} MB "
                f"| {megabytes(folder / name):,.0f} MB |",
                flush=True,
            )
            sums.add(alone(checksums, folder, name))
            shutil.rmtree(folder / name)
        if len(sums) > 1:
            raise SystemExit("The columns differ.")


if __name__ == "__main__":
    main()
