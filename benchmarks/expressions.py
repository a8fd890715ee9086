"""Expressions of ten terms over one batch, beside the same work in NumPy.

Both sides run on one thread, on arrays that are in memory. Times are the least CPU time of a call.
"""

import time
import timeit
from functools import partial

import numpy as np

from merlin.loader import Batch, Dataset, col, ops, when
from merlin.loader.graph.binder import bind
from merlin.loader.program.runner import Runner

SIZES = 4096, 65_536, 1_048_576


def columns(rows):
    rng = np.random.default_rng(0)
    floats = {name: rng.uniform(1, 100, rows).astype("f4") for name in "abcde"}
    counts = {name: rng.integers(1000, size=rows) for name in ("clicks", "views", "sales", "age")}
    return floats | {name.upper(): each.astype("f8") for name, each in floats.items()} | counts


def arithmetic(a, b, c, d, e):
    return a * b + c / (d + 1) - e * 0.5 + (a - c) * d


def ranking(x, where):
    rate = (x("clicks") + 1) / (x("views") + 20)
    return where(x("age") < 500, rate * x("A") + x("sales") * 0.1, rate.clip(0, 1) - x("B"))


def chosen(holds, one, other):
    return when(holds).then(one).otherwise(other)


CASES = {
    "Arithmetic, float32": lambda x, where: arithmetic(*map(x, "abcde")),
    "Arithmetic, float64": lambda x, where: arithmetic(*map(x, "ABCDE")),
    "Counts, a rate, `clip` and `when`": ranking,
}


def seconds(function, rows):
    calls = max(3, 2**21 // rows)
    return min(timeit.repeat(function, timer=time.process_time, number=calls, repeat=9)) / calls


def compare(write, rows):
    """Our seconds, for the call that a loader's thread makes, and NumPy's."""
    data, graph = columns(rows), "*" >> ops.Compute(result=write(col, chosen))
    program = bind(graph, Dataset(data).schema, lambda names: [], lambda names: []).program
    ours, numpy = partial(Runner(program).run, Batch(data)), partial(write, data.get, np.where)
    np.testing.assert_array_equal(ours()["result"].values, numpy(), strict=True)
    return seconds(ours, rows), seconds(numpy, rows)


def main():
    print("| Expression | Rows | merlin-loader | NumPy | Ratio |\n|---|--:|--:|--:|--:|")
    for name, write in CASES.items():
        for rows in SIZES:
            ours, numpy = (each * 1e6 for each in compare(write, rows))
            print(f"| {name} | {rows:,} | {ours:,.0f} µs | {numpy:,.0f} µs | {numpy / ours:.1f}x |")


if __name__ == "__main__":
    main()
