"""How far a batch's label rate strays from the true one, on data that is sorted by its label.

The error is the root mean square over the batches of several epochs, and over label rates from
5% to 95%, so that no figure rests on where one boundary happens to fall.
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader import LoaderBase

GROUPS, GROUP_ROWS, BATCH_SIZE, EPOCHS = 250, 8192, 4096, 3
ROWS = GROUPS * GROUP_ROWS
ROW_BYTES = 8  # Of the buffer: one int32, and four bytes for the row's place.
RATES = np.linspace(0.05, 0.95, 11)


def error(orders: list[np.ndarray]) -> float:
    """Each order is an epoch's row numbers. At a given rate, the lowest rows are the positives."""
    batches = np.concatenate(orders).reshape(-1, BATCH_SIZE)
    errors = [np.mean(batches < rate * ROWS, axis=1) - rate for rate in RATES]
    return float(np.sqrt(np.mean(np.square(errors))))


def loader_order(loader: LoaderBase) -> np.ndarray:
    return np.concatenate([features["row"].values for features, _ in loader])


def usual_order(window: int, rng: np.random.Generator) -> np.ndarray:
    """Groups in random order, and a perfect shuffle of each `window` of them."""
    groups = rng.permutation(np.arange(ROWS, dtype=np.int32).reshape(GROUPS, GROUP_ROWS))
    windows = np.array_split(groups, -(-GROUPS // window))
    return np.concatenate([rng.permutation(rows.ravel()) for rows in windows])


def main() -> None:
    rng = np.random.default_rng(0)
    perfect = error([rng.permutation(ROWS) for _ in range(EPOCHS)])
    print("| row groups in the buffer | merlin-loader | groups in random order | perfect shuffle |")
    print("|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sorted.parquet"
        pq.write_table(pa.table({"row": np.arange(ROWS, dtype=np.int32)}), path, GROUP_ROWS)
        for window in (1, 4, 16, 64, GROUPS):
            size = window * GROUP_ROWS * ROW_BYTES
            loader = LoaderBase(path, BATCH_SIZE, shuffle=True, buffer_size=size)
            ours = error([loader_order(loader) for _ in range(EPOCHS)])
            usual = error([usual_order(window, rng) for _ in range(EPOCHS)])
            print(f"| {window} of {GROUPS} | {ours:.4f} | {usual:.4f} | {perfect:.4f} |")


if __name__ == "__main__":
    main()
