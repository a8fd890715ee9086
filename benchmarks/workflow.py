"""Fitting a workflow beside Polars and DuckDB, its memory at ten times the rows, and serving.

python -m benchmarks.workflow [fit] [words] [words-plain] [memory] [serve]
"""

import json
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders.release import use_release
from benchmarks.workloads import DENSE, IDS, WORKLOADS

FILES = WORKLOADS["clicks"].files
ROUNDS = 3


def fit_ours(files):
    from merlin.loader import Workflow, ops

    return Workflow((IDS >> ops.Categorify()) + (DENSE >> ops.Normalize())).fit(files)


def ours(files):
    workflow = fit_ours(files)
    return [workflow.vocabulary(name).to_arrow() for name in IDS]


def with_polars(files, engine):
    import polars as pl

    rows = pl.scan_parquet(files)
    counts = [rows.group_by(c).len().sort(["len", c], descending=[True, False]) for c in IDS]
    moments = rows.select(pl.col(DENSE).mean(), pl.col(DENSE).std().name.suffix("_std"))
    *frames, _ = pl.collect_all([*counts, moments], engine=engine)
    return [frame[name] for name, frame in zip(IDS, frames, strict=True)]


def with_duckdb(files):
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.sql("SET enable_progress_bar = false")
        database.read_parquet(files).create_view("clicks")
        moments = ", ".join(f"avg({name}), stddev_samp({name})" for name in DENSE)
        database.sql(f"SELECT {moments} FROM clicks").fetchall()
        query = "SELECT {0}, count(*) AS n FROM clicks GROUP BY {0} ORDER BY n DESC, {0}"
        return [pa.table(database.sql(query.format(name)))[name] for name in IDS]


def fit(workload):
    """Each contender leaves its ids in its own arrays, and makes no Python strings."""
    contenders = {
        "merlin-loader": ours,
        "Polars, streaming": partial(with_polars, engine="streaming"),
        "Polars, in memory": partial(with_polars, engine="in-memory"),
        "DuckDB": with_duckdb,
    }
    files = WORKLOADS[workload].files
    expected, seconds = ours(files), {name: [] for name in contenders}
    for name in [*contenders] * ROUNDS:
        started = time.perf_counter()
        found = contenders[name](files)
        seconds[name].append(time.perf_counter() - started)
        if not all(map(np.array_equal, found, expected)):
            raise SystemExit(f"{name} found other vocabularies.")
    print(f"{workload}: 26 vocabularies of {sum(map(len, expected)):,} ids in all, and 13 moments")
    print("| | seconds | against ours |\n|---|--:|--:|")
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"| {name} | {median:.2f} | {median / medians['merlin-loader']:.1f}x |")


def peak(repeats):
    """The same files over again, so that the rows grow and the distinct ids do not."""
    from benchmarks.measure import reset_peak, resident_bytes
    from merlin.loader import Dataset

    fit_ours(Dataset(FILES).head(1000))
    data = Dataset([Dataset(FILES[:2])] * int(repeats))
    before = reset_peak()
    fit_ours(data)
    return data.num_rows, resident_bytes("VmHWM") - before


def memory():
    print("| rows | peak memory of the fit |\n|--:|--:|")
    for repeats in 1, 10:
        rows, size = in_new_process("peak", repeats)
        print(f"| {rows:,} | {size / 1e6:.0f} MB |")


def latency(rows):
    """Median milliseconds for a request of Python lists, through 40 columns."""
    from merlin.loader import Dataset, Workflow, ops

    table = pq.read_table(WORKLOADS["dlrm"].files[0])[:100_000]
    table = table.append_column("history", [[[7, 3, 9]] * len(table)])
    data, request = Dataset(table), table[: int(rows)].to_pydict()
    dense, ids = DENSE >> ops.FillMissing(0) >> ops.LogOp(), [*IDS, "history"]
    graph = (dense >> ops.Normalize() >> ops.Stack("dense")) + (ids >> ops.Categorify())
    serve = Workflow(graph).fit(data).transform
    seconds = []
    for _ in range(300):
        started = time.perf_counter()
        serve(request)
        seconds.append(time.perf_counter() - started)
    return 1e3 * statistics.median(seconds)


def serve():
    print("| rows | `workflow.transform` | the last release | ratio |\n|--:|--:|--:|--:|")
    for rows in 1, 500:
        # One process is done in a fraction of a second, which a noisy neighbour can fill.
        rounds = [
            [in_new_process("latency", version, rows) for version in ("ours", "release")]
            for _ in range(5)
        ]
        mine, old = map(statistics.median, zip(*rounds, strict=True))
        print(f"| {rows} | {mine:.2f} ms | {old:.2f} ms | {old / mine:.1f}x |")


def in_new_process(*arguments):
    command = [sys.executable, "-m", "benchmarks.workflow", *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["peak", repeats]:
            print(json.dumps(peak(repeats)))
        case ["latency", version, rows]:
            if version == "release":
                use_release()
            print(json.dumps(latency(rows)))
        case parts:
            known = {name: partial(fit, name) for name in ("words", "words-plain")}
            known = {"fit": partial(fit, "clicks"), **known, "memory": memory, "serve": serve}
            for part in parts or known:
                known[part]()
