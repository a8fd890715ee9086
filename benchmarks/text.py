"""Converting CSV and JSON Lines, beside pyarrow reading the same file and writing Parquet."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

from merlin.loader import Dataset


def clicks(rng, rows):
    """Like Criteo's logs: a label, 13 counts and 26 hexadecimal ids, of which some are missing."""
    columns = {"label": rng.integers(0, 2, rows)}
    for number in range(1, 14):
        columns[f"I{number}"] = pd.array(rng.lognormal(2, 2, rows).astype(int) - 1, "Int64")
    for number, size in enumerate(np.geomspace(3, 100_000, 26).astype(int), 1):
        ids = np.char.mod("%08x", rng.integers(0, 2**32, size)).astype(object)
        columns[f"C{number}"] = ids[rng.zipf(1.2, rows) % size]
    frame = pd.DataFrame(columns)
    return frame.mask((rng.random(frame.shape) < 0.05) & (frame.columns != "label"))


def ratings(rng, rows):
    return pd.DataFrame(
        {
            "user": rng.integers(0, 200_000, rows),
            "item": rng.zipf(1.2, rows) % 50_000,
            "rating": rng.integers(1, 11, rows) / 2,
            "seconds": rng.integers(10**9, 2 * 10**9, rows),
        }
    )


def reviews(rng, rows):
    """Times, floats, booleans, and text that needs quotes."""
    words = np.array(["a", "fine", "film,", "but", "far", "too", '"long"', "for", "café", "nights"])
    texts = np.array([" ".join(rng.choice(words, 12)) for _ in range(20_000)], object)
    times = np.datetime64("2024-01-01") + rng.integers(0, 10**8, rows).astype("m8[s]")
    return pd.DataFrame(
        {
            "user": rng.integers(0, 2**62, rows),
            "time": times.astype(str),
            "score": rng.normal(size=rows),
            "bought": rng.random(rows) < 0.5,
            "text": rng.choice(texts, rows),
        }
    )


def sessions(rng, rows):
    """Like OTTO's: a list of objects in each row."""
    kinds = ["clicks", "carts", "orders"]
    events = [
        {"aid": item, "ts": 1_659_304_800_000 + 977 * at, "type": kinds[item % 3]}
        for at, item in enumerate(rng.integers(0, 10**6, 10 * rows).tolist())
    ]
    lists = [events[10 * row : 10 * row + 1 + row % 19] for row in range(rows)]
    return pd.DataFrame({"session": range(rows), "events": lists})


FILES = {
    "clicks.csv": (clicks, 250_000),
    "ratings.csv": (ratings, 2_000_000),
    "reviews.csv": (reviews, 500_000),
    "clicks.jsonl": (clicks, 100_000),
    "ratings.jsonl": (ratings, 1_000_000),
    "reviews.jsonl": (reviews, 300_000),
    "sessions.jsonl": (sessions, 100_000),
}


def write(path):
    make, rows = FILES[path.name]
    frame = make(np.random.default_rng(0), rows)
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_json(path, orient="records", lines=True)


def ours(path, scratch):
    with contextlib.redirect_stderr(io.StringIO()):  # The progress bar.
        return Dataset(path, cache_dir=scratch).num_rows


def with_pyarrow(path, scratch):
    table = (pyarrow.csv.read_csv if path.suffix == ".csv" else pyarrow.json.read_json)(path)
    pq.write_table(table, Path(scratch, "rows.parquet"), row_group_size=65_536)
    return len(table)


def cpu_seconds(contender, path):
    with tempfile.TemporaryDirectory() as scratch:
        started = time.process_time()
        if contender(path, scratch) != FILES[path.name][1]:
            raise SystemExit(f"{contender.__name__} lost rows of {path.name}.")
        return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", nargs="+", choices=FILES, default=list(FILES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    (folder := Path(__file__).parent / "data" / "text").mkdir(parents=True, exist_ok=True)
    print("| File | MB | merlin-loader, MB a CPU second | pyarrow | Our time over pyarrow's |")
    print("|---|--:|--:|--:|--:|")
    for path in (folder / name for name in options.files):
        if not path.exists():
            write(path)
        rounds = [
            [cpu_seconds(contender, path) for contender in (ours, with_pyarrow)]
            for _ in range(1 + options.rounds)
        ][1:]  # The first loads the kernels.
        mine, theirs = map(statistics.median, zip(*rounds, strict=True))
        size = path.stat().st_size / 1e6
        rates = f"{size / mine:.0f} | {size / theirs:.0f}"
        print(f"| {path.name} | {size:.0f} | {rates} | {mine / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
