"""Turning a Parquet column of string ids into table rows, beside `pandas.Index.get_indexer`."""

import statistics
import time

import pandas as pd
import pyarrow.parquet as pq

from benchmarks.workloads import dataset, string_ids
from merlin.loader import Dataset, LoaderBase
from merlin.loader.ops import EmbeddingOperator


def main():
    folder, ids = dataset("strings"), string_ids()
    index = pd.Index(ids.astype(object), dtype=object)  # The fastest of pandas' string indexes.
    positions = pd.RangeIndex(len(ids)).to_numpy()[:, None]
    graph = (["item"] >> EmbeddingOperator(positions, id_lookup_table=ids))["embeddings"]
    loader = LoaderBase(Dataset(folder), 4096, shuffle=True, transforms=graph)

    def ours():
        return sum(int(batch["embeddings"].values.sum()) for batch, _ in loader)

    def with_pandas():
        columns = (pq.read_table(path, columns=["item"])["item"] for path in folder.iterdir())
        keys = (pd.Index(column.to_numpy(), dtype=object) for column in columns)
        return sum(int(index.get_indexer(each).sum()) for each in keys)

    if ours() != with_pandas():
        raise SystemExit("The two found different rows.")
    rates = {ours: [], with_pandas: []}
    for contender in [*rates] * 3:
        started = time.perf_counter()
        contender()
        rates[contender].append(loader.dataset.num_rows / (time.perf_counter() - started) / 1e6)
    mine, theirs = map(statistics.median, rates.values())
    print("| merlin-loader, shuffled | pandas, in order | ratio |\n|--:|--:|--:|")
    print(f"| {mine:.1f}M rows/s | {theirs:.1f}M rows/s | {mine / theirs:.1f}x |")


if __name__ == "__main__":
    main()
