"""Part of a row group, read from its own pages by our decoder and by pyarrow."""

import datetime
import decimal

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.sources.parquet.footers import Footers
from merlin.loader.sources.parquet.source import ParquetSource
from merlin.loader.storage.file import File
from tests.sources.parquet.files import Readings, contents, pick, write_random

ROWS = 20_000


def uploaded(path):
    fsspec.filesystem("memory").pipe(str(path), path.read_bytes())
    return f"memory://{path}"


def some_span(rng, rows):
    start = pick(rng, 0, int(rng.integers(rows)), int(rng.integers(rows)))
    return range(start, pick(rng, rows, start + 1, int(rng.integers(start, rows)) + 1))


@pytest.mark.parametrize("seed", range(25))
def test_our_decoder_gives_the_rows_that_pyarrow_finds_in_the_whole_group(seed, tmp_path):
    rng = np.random.default_rng(seed)
    path = write_random(rng, tmp_path / "a.parquet", 1500, 6)
    readings = Readings(Dataset(uploaded(path) if seed % 2 else path))
    for group in readings.groups * 3:
        span = some_span(rng, readings.source.group_rows[group])
        found = readings.ours([group], None, span)
        assert found.columns.keys() == readings.ours([group]).columns.keys()
        for name, column in found.columns.items():
            assert contents(column) == contents(readings.pyarrows([group], name, span)), name


def varied(path, **options):
    rows = range(ROWS)
    words = [None if row % 13 == 0 else f"w{row * row % 9973}" for row in rows]
    table = pa.table(
        {
            "id": rows,
            "word": words,
            "kind": pa.array([f"k{row // 700}" for row in rows]).dictionary_encode(),
            "long": [f"{row}{'x' * 900 * (row % 100 == 0)}" for row in rows],
            "money": [decimal.Decimal(row) / 100 for row in rows],
            "day": [datetime.date(2000, 1, 1) + datetime.timedelta(row % 999) for row in rows],
            "words": [None if row % 7 == 0 else words[row : row + row % 5] for row in rows],
            "nested": [[[row] * (row % 3)] * (row % 2 + 1) for row in rows],
            "user": [{"age": row % 90, "name": words[row]} for row in rows],
            "counts": pa.array(
                [[(f"k{row}", row)] * (row % 2) for row in rows], pa.map_(pa.string(), pa.int64())
            ),
        }
    )
    sizes = {"data_page_size": 2000, "dictionary_pagesize_limit": 9000, "write_batch_size": 100}
    pq.write_table(table, path, **sizes, **options)
    return contents_of(Dataset(path)).source.leaves()[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "gzip", "write_page_checksum": True},
        {"compression": "zstd", "data_page_version": "2.0", "write_page_index": True},
        {"use_dictionary": False, "column_encoding": {"id": "DELTA_BINARY_PACKED"}},
    ],
    ids=str,
)
def test_pyarrow_gives_the_same_rows_from_their_pages_alone(options, tmp_path):
    source, rng = varied(tmp_path / "a.parquet", **options), np.random.default_rng(0)
    names = list(source.fields)
    whole = source.read(0, names)
    for _ in range(12):
        rows = np.array(some_span(rng, ROWS)[:: pick(rng, 1, 1, 3)])
        found, expected = source.take(0, names, rows), whole.take(rows)
        assert found.column_names == names
        for name in names:
            assert found[name].equals(expected[name]) or (
                found[name].to_pylist() == expected[name].to_pylist()
            )


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_only_the_pages_of_the_rows_are_read(version, tmp_path):
    source = varied(tmp_path / "a.parquet", data_page_version=version)
    names = ["id", "word", "long", "words", "nested"]
    positions = np.array(source.column_map.columns(names))
    pages = source.skipper.pages(0, positions, 12_000, 13_000)
    assert pages.first_row.min() > 11_000
    assert pages.stop_row.max() < 14_000
    assert pages.head[0] == 0  # The ids outgrew their dictionary long before.


def test_with_an_offset_index_a_remote_run_fetches_only_its_pages(tmp_path, monkeypatch):
    ids, path = np.random.default_rng(0).integers(2**62, size=200_000), tmp_path / "a.parquet"
    lists = pa.ListArray.from_arrays(np.arange(len(ids) + 1), ids)
    table = pa.table({"id": ids, "word": pa.array(ids).cast(pa.string()), "list": lists})
    pq.write_table(table, path, use_dictionary=False, data_page_size=9000, write_page_index=True)
    dataset = Dataset(uploaded(path))
    reader, fetched, fetch = contents_of(dataset).reader(dataset.schema), [], File._fetch
    monkeypatch.setattr(
        File, "_fetch", lambda file, some: fetched.extend(some) or fetch(file, some)
    )
    batch = reader.read_run(0, range(90_000, 100_000))
    assert {name: batch[name].to_list() for name in batch} == table[90_000:100_000].to_pydict()
    assert 0 < sum(stop - start for start, stop in fetched) < path.stat().st_size / 10


def test_damage_in_other_pages_does_not_reach_a_run(tmp_path):
    """Which shows that neither decoder opens them."""
    path, words = tmp_path / "a.parquet", [f"word {row}" for row in range(ROWS)]
    options = {"use_dictionary": False, "write_page_checksum": True, "data_page_size": 5000}
    pq.write_table(pa.table({"id": range(ROWS), "word": words}), path, **options)
    content, group = bytearray(path.read_bytes()), pq.read_metadata(path).row_group(0)
    for column in range(2):
        content[group.column(column).data_page_offset + 500] ^= 0xFF
    path.write_bytes(content)
    dataset = Dataset(path)
    reader = contents_of(dataset).reader(dataset.schema)
    batch = reader.read_run(0, range(9_000, 9_500))
    assert batch["id"].to_list() == list(range(9_000, 9_500))
    assert batch["word"].to_list() == words[9_000:9_500]
    with pytest.raises(OSError, match="CRC"):
        reader.read_run(0, range(500))


def test_the_second_half_of_every_public_file_is_what_pyarrow_reads(shared_data):
    """Other writers cut pages otherwise, and some have no sound headers or sizes."""
    checked = 0
    for path in sorted(shared_data.rglob("*.parquet")):
        try:
            source = ParquetSource(File.at(fsspec.filesystem("file"), str(path)), Footers({}))
            names = [name for name, field in source.fields.items() if not field.problem]
            whole = source.read(0, names)
        except (OSError, ValueError, IndexError, pa.ArrowException):  # Nothing to compare with.
            continue
        if (half := len(whole) // 2) and names:
            found = source.take(0, names, np.arange(half, min(half + 500, len(whole))))
            for name in names:
                assert plain(found[name]) == plain(whole[name][half : half + 500]), (path, name)
            checked += 1
    assert checked > 20


def plain(column):
    """NaN equals itself here, and times need not fit Python's."""
    return pa.concat_arrays(column.chunks).to_string(window=1000, container_window=1000)
