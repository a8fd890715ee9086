"""Histories of 50 items: cut from sorted events, beside DuckDB and Polars storing the lists.

Each step runs in a process of its own, so that its peak memory is its own.
"""

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.measure import alone, resident_bytes
from merlin.loader import Dataset, LoaderBase

LENGTH = 50
GROUP_ROWS = 2**16
SLICE_ROWS = 2_500_000
"""The peers write the users in slices of this many events. At once, the lists would take 15 GB."""


def write_log(folder, events):
    """In time order, with no two times alike. The busiest user has 1% of 50M events."""
    rng, start = np.random.default_rng(0), 1_700_000_000_000
    (folder / "log").mkdir()
    for number, first in enumerate(range(0, events, 10**6)):
        rows = min(10**6, events - first)
        columns = {
            "user": (rng.random(rows) ** 3 * (events // 50)).astype(np.int64),
            "item": (rng.random(rows) ** 3 * 100_000).astype(np.int64),
            "time": start + np.cumsum(rng.integers(1, 1000, rows)),
        }
        start = columns["time"][-1]
        pq.write_table(pa.table(columns), folder / "log" / f"{number:04}.parquet", GROUP_ROWS)


def ours(folder, events):
    log = Dataset(folder / "log", cache_dir=folder / "ours")
    return log.with_history("item", by="user", order_by="time", length=LENGTH)


def duckdb_lists(folder, events):
    import duckdb

    (folder / "duckdb").mkdir()
    connection, slices = duckdb.connect(), -(-events // SLICE_ROWS)
    connection.execute("SET preserve_insertion_order = false; SET enable_progress_bar = false")
    connection.execute("CREATE TABLE log AS FROM read_parquet(?)", [f"{folder}/log/*.parquet"])
    for number in range(slices):
        connection.sql(
            f"""SELECT *, coalesce(list(item) OVER earlier, []) AS item_history
            FROM log WHERE user % {slices} = {number} WINDOW earlier AS (
                PARTITION BY user ORDER BY time ROWS BETWEEN {LENGTH} PRECEDING AND 1 PRECEDING)"""
        ).write_parquet(f"{folder}/duckdb/{number}.parquet", row_group_size=GROUP_ROWS)


def polars_lists(folder, events):
    import polars as pl

    (folder / "polars").mkdir()
    log, slices = pl.read_parquet(folder / "log"), -(-events // SLICE_ROWS)
    for number in range(slices):
        rows = log.filter(pl.col("user") % slices == number).sort("user", "time")
        # Leaving a gap between users is quicker than rolling within groups.
        index = pl.int_range(pl.len()) + pl.col("user").rle_id().cast(pl.Int64) * LENGTH
        windows = rows.with_columns(index=index).rolling(
            "index", period=f"{LENGTH}i", closed="left"
        )
        rows = rows.with_columns(windows.agg(item_history="item")["item_history"])
        path = folder / "polars" / f"{number}.parquet"
        rows.write_parquet(path, compression="snappy", row_group_size=GROUP_ROWS)


def sorted_alone(folder, events):
    import polars as pl

    (folder / "sorted").mkdir()
    rows = pl.read_parquet(folder / "log").sort("user", "time").to_arrow()
    pq.write_table(rows, folder / "sorted" / "events.parquet")


def epoch(folder, events, name):
    """Seconds and CPU seconds of a shuffled epoch, and sums that tell histories apart."""
    data = ours(folder, events) if name == "ours" else Dataset(folder / name)
    loader = LoaderBase(data, 4096, shuffle=True)
    for _ in LoaderBase(data.head(2 * GROUP_ROWS), 4096, shuffle=True):  # Loads the kernels.
        pass
    items = checksum = 0
    started = time.perf_counter(), time.process_time()
    for batch, _ in loader:
        values, offsets = batch["item_history"].values, batch["item_history"].offsets
        filled = np.flatnonzero(np.diff(offsets))
        items += len(values)
        ends = values[offsets[filled + 1] - 1] + 3 * values[offsets[filled]]
        checksum += int(ends @ batch["item"].values[filled])
    return time.perf_counter() - started[0], time.process_time() - started[1], (items, checksum)


def timed(step, folder, events):
    started = time.perf_counter(), time.process_time()
    step(folder, events)
    return (
        time.perf_counter() - started[0],
        time.process_time() - started[1],
        resident_bytes("VmHWM"),
    )


def megabytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=50_000_000, help="50 for each user")
    parser.add_argument("--peers", nargs="*", default=["duckdb", "polars"])
    options = parser.parse_args()
    events, steps = options.events, {"duckdb": duckdb_lists, "polars": polars_lists}
    with tempfile.TemporaryDirectory() as scratch:
        folder, sums = Path(scratch), set()
        write_log(folder, events)
        alone(sorted_alone, folder, events)
        # Compiling is paid once for each install, so it is left out.
        (folder / "few").mkdir()
        write_log(folder / "few", 100)
        ours(folder / "few", 100)
        print(f"The sorted events alone take {megabytes(folder / 'sorted'):,.0f} MB.\n")
        print("| | preparing | its CPU time | peak memory | disk | an epoch | its CPU time |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        for name in "ours", *options.peers:
            wall, cpu, peak = alone(timed, steps.get(name, ours), folder, events)
            epoch_wall, epoch_cpu, found = alone(epoch, folder, events, name)
            print(
                f"| {name} | {wall:.1f} s | {cpu:.1f} s | {peak / 1e6:,.0f} MB "
                f"| {megabytes(folder / name):,.0f} MB | {epoch_wall:.1f} s | {epoch_cpu:.1f} s |",
                flush=True,
            )
            sums.add(found)
            shutil.rmtree(folder / name)
        if len(sums) > 1:
            raise SystemExit("The histories differ.")


if __name__ == "__main__":
    main()
