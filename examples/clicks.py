"""Made-up click logs for the training examples."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

ITEMS = 100


def write_clicks(folder: str, files: int = 4, rows: int = 5_000) -> None:
    """A click is likely if the item appeals, is cheap, and follows items that appealed."""
    rng = np.random.default_rng(0)
    appeal = rng.normal(size=ITEMS)
    for number in range(files):
        item = rng.integers(1, ITEMS, rows, np.int32)  # 0 is kept for padding.
        price = rng.normal(size=rows).astype(np.float32)
        lengths = rng.integers(0, 6, rows)
        seen = rng.integers(1, ITEMS, lengths.sum(), np.int32)
        mood = np.bincount(np.repeat(np.arange(rows), lengths), appeal[seen], rows)
        odds = 2 * appeal[item] - price + mood
        columns = {
            "item": item,
            "price": price,
            "history": pa.ListArray.from_arrays(np.r_[0, lengths.cumsum()].astype(np.int32), seen),
            "click": (odds > rng.logistic(size=rows)).astype(np.float32),
        }
        pq.write_table(pa.table(columns), Path(folder) / f"day-{number}.parquet")
