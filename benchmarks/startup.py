"""Seconds from the import to the first batch or answer, with empty caches, beside the last release.

python -m benchmarks.startup [CASE ...]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders.release import use_release
from benchmarks.workloads import DENSE, IDS, WORKLOADS

ROUNDS = 3


def first_batch(source, **options):
    from merlin.loader import LoaderBase

    return next(LoaderBase(source, 4096, shuffle=True, **options))


def small(folder):
    return first_batch(str(folder / "log.parquet"))


def clicks(folder):
    return first_batch(WORKLOADS["clicks"].files)


def one_group(folder):
    return first_batch(str(folder / "one-group.parquet"))


def history(folder):
    """The README's pipeline, with its sort and its fit."""
    from merlin.loader import Dataset, Workflow, ops

    order = {"by": "user", "order_by": "time"}
    rows = Dataset(folder / "log.parquet").with_history("item", length=20, **order)
    train, _ = rows.split_last(1, **order)
    graph = ["item", "item_history"] >> ops.Categorify() >> ops.Padding(20)
    return first_batch(train, transforms=Workflow(graph).fit(train))


def request(folder):
    from merlin.loader import Workflow

    row = dict.fromkeys(DENSE, 1.5) | dict.fromkeys(IDS, "00000000")
    return Workflow.load(folder / "workflow").transform(row)


CASES = {case.__name__: case for case in (small, clicks, one_group, history, request)}


def prepare(folder):
    """With the release, so that both can load the workflow."""
    from merlin.loader import Workflow, ops

    ids = np.random.default_rng(0).integers(0, 5000, (2, 100_000))
    log = {"user": ids[0], "item": ids[1], "time": np.arange(100_000)}
    log["tags"] = [[item] * (item % 5) for item in ids[1].tolist()]
    pq.write_table(pa.table(log), folder / "log.parquet", 25_000)
    rows = pq.read_table(WORKLOADS["clicks"].files)
    pq.write_table(rows, folder / "one-group.parquet", len(rows))
    dense = DENSE >> ops.LogOp() >> ops.Normalize() >> ops.Stack("dense")
    workflow = Workflow(dense + (IDS >> ops.Categorify() >> ops.Stack("sparse")))
    workflow.fit(pq.read_table(WORKLOADS["words"].files[0])[:100_000]).save(folder / "workflow")


def measure(name, version, folder):
    started = time.perf_counter()
    use_release() if version == "release" else __import__("merlin.loader")
    imported = time.perf_counter()
    (CASES | {"prepare": prepare})[name](Path(folder))
    return imported - started, time.perf_counter() - imported


def in_new_process(name, version, folder, kernels=None, compile="background"):
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {
            "MERLIN_LOADER_COMPILE": compile,
            "NUMBA_CACHE_DIR": kernels or empty,
            "XDG_CACHE_HOME": empty,
        }
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        command = [sys.executable, "-m", "benchmarks.startup", "measure", name, version, folder]
        return json.loads(subprocess.check_output(command, env=environment))


def main(names):
    print(
        "| | import | then | the release | ratio | with cached kernels |\n|---" + "|--:" * 5 + "|"
    )
    with tempfile.TemporaryDirectory() as folder:
        in_new_process("prepare", "release", folder)
        for name in names:
            in_new_process(name, "ours", folder, folder, "wait")
            sides = ("ours", folder), ("release", folder), ("ours", folder, folder)
            rounds = [[in_new_process(name, *side) for side in sides] for _ in range(ROUNDS)]
            imports = statistics.median(one[0][0] for one in rounds)
            ours, old, cached = np.median(rounds, axis=0)[:, 1]
            times = f"{imports:.2f} s | {ours:.2f} s | {old:.1f} s"
            print(f"| `{name}` | {times} | {old / ours:.0f}x | {cached:.2f} s |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main(sys.argv[1:] or CASES)
