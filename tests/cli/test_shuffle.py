from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from merlin.loader.dataset.writing import shuffle, stored_rows
from merlin.loader.sources.parquet import writer
from tests.dataset.reading import write


def order(rows, seed, scratch, piece=100):
    table = pa.table({"key": np.arange(rows)})
    pieces = (table[start : start + piece] for start in range(0, rows, piece))
    return pa.concat_tables(shuffle.shuffled(pieces, seed, scratch))["key"].to_pylist()


def test_every_order_is_equally_likely(tmp_path):
    counts = Counter(tuple(order(4, seed, tmp_path)) for seed in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 49.7  # χ²(23) at 0.1%.


def test_the_order_does_not_depend_on_memory_or_layout(tmp_path, monkeypatch):
    expected = order(1003, 7, tmp_path)
    assert sorted(expected) == list(range(1003))
    assert expected != order(1003, 8, tmp_path)
    monkeypatch.setattr(shuffle, "_BITS", 2)  # So that the files are dealt again, several times.
    monkeypatch.setattr(shuffle, "MEMORY_BYTES", 500)
    assert order(1003, 7, tmp_path, piece=13) == expected
    assert list(tmp_path.iterdir()) == []


def test_one_large_row_group_is_mixed_whole_in_little_memory(run, monkeypatch):
    rows = 2**20
    write(
        Path("in.parquet"),
        {"id": np.arange(rows), "twice": 2 * np.arange(rows)},
        use_dictionary=False,
        data_page_size=2**16,
    )
    assert pq.read_metadata("in.parquet").num_row_groups == 1
    monkeypatch.setattr(shuffle, "MEMORY_BYTES", 2**20)
    monkeypatch.setattr(stored_rows, "_PIECE_BYTES", 2**18)
    monkeypatch.setattr(writer, "GROUP_BYTES", 2**19)
    held, sort, before = [], shuffle._sort, pa.total_allocated_bytes()
    monkeypatch.setattr(
        shuffle, "_sort", lambda tables: held.append(pa.total_allocated_bytes()) or sort(tables)
    )
    run("convert", "in.parquet", "out", "--shuffle", "--seed", 3)
    assert max(held) - before < 24 * rows / 2  # A row and its key take 24 bytes.
    table = pq.read_table("out")
    ids = table["id"].to_numpy()
    assert np.array_equal(np.sort(ids), np.arange(rows))
    assert np.array_equal(table["twice"].to_numpy(), 2 * ids)
    places = np.bincount(ids // 2**16 * 16 + np.arange(rows) // 2**16)
    assert ((places - 4096) ** 2 / 4096).sum() < 296  # χ²(225) at 0.1%.
    assert abs(np.corrcoef(ids[:-1], ids[1:])[0, 1]) < 0.004


def test_the_seed_chooses_the_order(run):
    write(Path("in.parquet"), {"id": range(50)})
    for name, flags in {"a": [], "b": ["--seed", 0], "c": ["--seed", -1]}.items():
        run("convert", "in.parquet", name, "--shuffle", *flags)
    assert pq.read_table("a") == pq.read_table("b") != pq.read_table("c")
    assert "--shuffle" in run("convert", "in.parquet", "d", "--seed", 1, status=1).err
