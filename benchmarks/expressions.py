"""Expressions of ten terms, beside the same work in NumPy. Times are the least CPU time of a batch.

One call has a fixed cost, which a loader shares among many small batches. So each is timed both as
one call on one thread, and in a loader, where NumPy's is a function among the `transforms`.
"""

import time
import timeit
from collections import deque
from functools import partial

import numpy as np

from merlin.loader import Batch, ColumnSelector, Dataset, LoaderBase, col, ops, when
from merlin.loader.expressions.terms import column_names
from merlin.loader.graph.binder import bind
from merlin.loader.program.runner import Runner

ROWS = 2**20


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


def seconds(function, calls):
    return min(timeit.repeat(function, timer=time.process_time, number=calls, repeat=9)) / calls


def one_call(write, rows):
    """Our seconds, for the call that a loader's thread makes, and NumPy's."""
    data, graph = columns(rows), "*" >> ops.Compute(result=write(col, chosen))
    program = bind(graph, Dataset(data).schema, lambda names: [], lambda names: []).program
    ours, numpy = partial(Runner(program).run, Batch(data)), partial(write, data.get, np.where)
    np.testing.assert_array_equal(ours()["result"].values, numpy(), strict=True)
    return [seconds(each, 2 * ROWS // rows) for each in (ours, numpy)]


def in_a_loader(write, rows):
    """All of the loader's own work is counted on both sides."""

    def numpy(batch):
        return {"result": write(lambda name: batch[name].values, np.where)}

    expression = write(col, chosen)
    dataset, names = Dataset(columns(ROWS)), column_names(expression.term)
    graphs = names >> ops.Compute(result=expression), ColumnSelector(names) >> numpy
    loaders = [LoaderBase(dataset, rows, transforms=graph) for graph in graphs]
    return [seconds(partial(deque, each, 0), 1) / len(each) for each in loaders]


WAYS = {"One call": (one_call, [4096, 65_536, ROWS]), "In a loader": (in_a_loader, [1024, 8192])}


def main():
    print("| Expression | Run as | Rows | merlin-loader | NumPy | Ratio |")
    print("|---|---|--:|--:|--:|--:|")
    for name, write in CASES.items():
        for way, (compare, sizes) in WAYS.items():
            for rows in sizes:
                ours, numpy = (each * 1e6 for each in compare(write, rows))
                times = f"{ours:,.0f} µs | {numpy:,.0f} µs | {numpy / ours:.1f}x"
                print(f"| {name} | {way} | {rows:,} | {times} |")


if __name__ == "__main__":
    main()
