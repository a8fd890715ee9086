"""The workloads, and the generated data that they read."""

import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DATA = Path(__file__).parent / "data"
FILES, GROUPS_PER_FILE = 8, 4
TABLE_ROWS, TABLE_DIM = 1_000_000, 64
BUCKETS, VECTOR_WIDTH = 1_000_003, 256
DENSE, IDS = [f"dense_{i}" for i in range(13)], [f"id_{i}" for i in range(26)]


@dataclass(frozen=True)
class Workload:
    data: str
    batch_size: int = 4096
    pad_to: int | None = None  # Pad every list to this length.
    lookup: str | None = None  # Add this column's vectors as "vectors"; a list is mean-pooled.
    stacked: bool = False  # Give only "dense", the logarithms, and "sparse", the hashed ids.
    fitted: bool = False  # Ids become their ranks by frequency, and "dense" is standardised.
    history: int | None = None  # Add so many of the user's earlier items to each event.
    width: int | None = None  # Every list has this length, and becomes a dense tensor.
    cached: bool = False  # Decoded data may be kept between epochs.
    framework: str = "torch"
    device: str | None = None  # Where the tensors must end up.
    engine: str | None = None
    cupy_table: bool = False  # The table may be on the GPU.

    @property
    def files(self) -> list[str]:
        return sorted(map(str, dataset(self.data).glob("*.parquet")))


WORKLOADS = {
    "clicks": Workload("clicks"),
    "clicks-256": Workload("clicks", 256),
    "clicks-65536": Workload("clicks", 65536),
    "sessions": Workload("sessions", pad_to=20),
    "dlrm": Workload("dlrm", stacked=True),
    "fitted": Workload("dlrm", stacked=True, fitted=True),
    "words": Workload("words", stacked=True, fitted=True),
    "words-hashed": Workload("words", stacked=True),
    "words-plain": Workload("words-plain", stacked=True, fitted=True),
    "word-lists": Workload("word-lists", pad_to=20, fitted=True),
    "history": Workload("events", fitted=True, history=50, pad_to=50),
    "history-1000": Workload("long-events", fitted=True, history=1000, pad_to=1000),
    "spark": Workload("spark"),
    "vectors": Workload("vectors", width=VECTOR_WIDTH),
    "lookup": Workload("lookup", lookup="item"),
    "bags": Workload("bags", lookup="items"),
    "clicks-cached": Workload("clicks", cached=True),
    "clicks-tf": Workload("clicks", framework="tensorflow"),
    "clicks-65536-tf": Workload("clicks", 65536, framework="tensorflow"),
    "clicks-jax": Workload("clicks", framework="jax"),
    "clicks-65536-jax": Workload("clicks", 65536, framework="jax"),
    "clicks-cuda": Workload("clicks", device="cuda"),
    "clicks-65536-cuda": Workload("clicks", 65536, device="cuda"),
    "clicks-65536-cudf": Workload("clicks", 65536, device="cuda", engine="cudf"),
    "bags-cuda": Workload("bags", lookup="items", device="cuda"),
    "bags-cupy": Workload("bags", lookup="items", device="cuda", cupy_table=True),
    "bags-cudf": Workload("bags", lookup="items", device="cuda", engine="cudf", cupy_table=True),
}


def table_ids():
    return np.random.default_rng(1).integers(0, 2**62, TABLE_ROWS)


def table_vectors():
    return np.random.default_rng(2).random((TABLE_ROWS, TABLE_DIM), np.float32)


def string_ids():
    return np.char.add("item-", table_ids().astype(str))


def _skewed(rng, size, count):
    """Ids below `size` whose frequency falls as 1 / id."""
    return (size ** rng.random(count)).astype(np.int64) - 1


def _lists(lengths, values):
    return pa.ListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values)


def _clicks(rng, rows):
    dense = {name: rng.standard_normal(rows, np.float32) for name in DENSE}
    sizes = np.geomspace(10, 10_000_000, 26)
    ids = {IDS[i]: _skewed(rng, size, rows).astype(np.int32) for i, size in enumerate(sizes)}
    return dense | ids


def _dlrm(rng, rows):
    """Clicks without negative numbers, which have no logarithm."""
    return {name: np.abs(values) for name, values in _clicks(rng, rows).items()}


def _as_words(ids):
    """As Criteo publishes its ids: 8 hexadecimal digits."""
    bits = (ids.astype(np.uint64) * np.uint64(2654435761)).astype(">u4")
    digits = np.frombuffer(bits.tobytes().hex().encode(), "S8")
    return pa.array(digits, pa.binary(8)).cast(pa.binary()).cast(pa.string())


def _words(rng, rows):
    return {
        name: _as_words(values) if name in IDS else values
        for name, values in _dlrm(rng, rows).items()
    }


def _word_lists(rng, rows):
    lengths = rng.geometric(1 / 12, rows)
    return {"items": _lists(lengths, _as_words(_skewed(rng, 1_000_000, lengths.sum())))}


def _events(users, rng, rows):
    return {
        "user": rng.integers(0, users, rows),
        "item": table_ids()[_skewed(rng, 200_000, rows)],
        "time": rng.integers(0, 2**50, rows),
    }


def _spark(rng, rows):
    return {
        name: pa.array(
            values.astype(np.int64) if name in IDS else values,
            mask=rng.random(rows) < 0.2 if number % 2 else None,
        )
        for number, (name, values) in enumerate(_clicks(rng, rows).items())
    }


def _vectors(rng, rows):
    values = rng.standard_normal(rows * VECTOR_WIDTH, np.float32)
    return {"vector": _lists(np.full(rows, VECTOR_WIDTH), values)}


def _sessions(rng, rows):
    lengths = rng.geometric(1 / 12, rows)
    count = lengths.sum()
    return {
        "items": _lists(lengths, _skewed(rng, 1_000_000, count)),
        "categories": _lists(lengths, _skewed(rng, 1000, count).astype(np.int32)),
        "dwell": _lists(lengths, rng.random(count, np.float32)),
    }


def _lookup(rng, rows):
    return {"item": rng.choice(table_ids(), rows)}


def _bags(rng, rows):
    lengths = rng.geometric(1 / 12, rows)
    return {"items": _lists(lengths, table_ids()[_skewed(rng, TABLE_ROWS, lengths.sum())])}


def _strings(rng, rows):
    return {"item": rng.choice(string_ids(), rows)}


_DATASETS = {
    "clicks": (_clicks, 4_000_000),
    "sessions": (_sessions, 1_000_000),
    "dlrm": (_dlrm, 4_000_000),
    "spark": (_spark, 2_000_000),
    "vectors": (_vectors, 400_000),
    "lookup": (_lookup, 4_000_000),
    "bags": (_bags, 1_000_000),
    "strings": (_strings, 4_000_000),
    "words": (_words, 4_000_000),
    "words-plain": (_words, 2_000_000),
    "word-lists": (_word_lists, 1_000_000),
    "events": (partial(_events, 100_000), 8_000_000),
    "long-events": (partial(_events, 500), 1_000_000),
}
_WRITTEN_WITH = {
    "spark": {"compression": "zstd", "data_page_version": "1.0"},
    "words-plain": {"dictionary_pagesize_limit": 2**16},  # Most columns soon outgrow it.
}


def dataset(name: str) -> Path:
    """The folder of a data set, which is written on first use, by default with Snappy."""
    folder, draft = DATA / name, DATA / f"{name}.partial"
    if not folder.exists():
        make, rows = _DATASETS[name]
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        rng, rows = np.random.default_rng(0), rows // FILES
        for index in range(FILES):
            table = pa.table(make(rng, rows) | {"label": rng.integers(0, 2, rows, np.int32)})
            path, options = draft / f"{index}.parquet", _WRITTEN_WITH.get(name, {})
            pq.write_table(table, path, rows // GROUPS_PER_FILE, **options)
        draft.rename(folder)
    return folder
