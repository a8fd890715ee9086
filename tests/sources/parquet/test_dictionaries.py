"""The dictionaries that a row group's runs share."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase, ops
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.sources.parquet import dictionaries
from merlin.loader.storage.file import File

ROWS, GROUP_ROWS = 60_000, 20_000


def write(path, first=0, **options):
    """Every value is in its group's dictionary, which takes 160 kB for each column."""
    ids = np.arange(first, first + ROWS)
    table = pa.table({"id": ids, "third": pa.array(ids / 3, mask=ids % 1000 == 999)})
    sizes = {"data_page_size": 2000, "write_batch_size": 500}
    pq.write_table(table, path, GROUP_ROWS, **sizes, **options)
    return table.set_column(1, "third", table["third"].fill_null(-1))


def reader_of(path, limit):
    dataset = Dataset(path, fill_null=-1)
    reader = contents_of(dataset).reader(dataset.schema)
    reader.dictionaries.limit_to(limit)
    return reader


def run(reader, group, start):
    batch = reader.read_run(group, range(start, start + 1500))
    return {name: batch[name].values.tolist() for name in batch}


def spoil_dictionaries(path):
    footer = pq.read_metadata(path)
    with path.open("r+b") as file:
        for group in map(footer.row_group, range(footer.num_row_groups)):
            for chunk in map(group.column, range(footer.num_columns)):
                file.seek(chunk.dictionary_page_offset + 100)
                file.write(b"spoilt")


@pytest.mark.parametrize("codec", ["snappy", "zstd"])
def test_only_the_dictionaries_that_do_not_fit_are_read_again(codec, tmp_path, monkeypatch):
    monkeypatch.setattr(File, "check_unchanged", lambda file: None)
    table = write(path := tmp_path / "a.parquet", compression=codec, write_page_checksum=True)
    reader = reader_of(path, 700_000)
    for group in range(3):
        assert run(reader, group, 0) == table.slice(group * GROUP_ROWS, 1500).to_pydict()
    spoil_dictionaries(path)
    for group in range(2):
        assert run(reader, group, 9000) == table.slice(group * GROUP_ROWS + 9000, 1500).to_pydict()
    with pytest.raises(OSError, match="CRC"):
        run(reader, 2, 9000)
    reader.dictionaries.limit_to(400_000)
    with pytest.raises(OSError, match="CRC"):
        run(reader, 1, 9000)


def test_a_dictionary_that_is_stored_as_it_is_takes_no_room(tmp_path, monkeypatch):
    table = write(path := tmp_path / "a.parquet", compression="none")
    monkeypatch.delattr(dictionaries, "reserve")
    assert run(reader_of(path, 2**30), 0, 9000) == table.slice(9000, 1500).to_pydict()


def test_a_damaged_dictionary_is_never_kept(tmp_path):
    write(path := tmp_path / "a.parquet", write_page_checksum=True)
    spoil_dictionaries(path)
    reader = reader_of(path, 2**30)
    for start in 0, 9000:
        with pytest.raises(OSError, match="CRC"):
            run(reader, 0, start)


def test_a_file_that_changes_is_noticed_though_its_dictionaries_are_kept(tmp_path):
    write(path := tmp_path / "a.parquet")
    reader = reader_of(path, 2**30)
    run(reader, 0, 0)
    write(path, first=10**9)
    with pytest.raises(OSError, match="changed"):
        run(reader, 0, 9000)


def test_a_copy_of_a_reader_takes_no_addresses_along(tmp_path):
    table = write(path := tmp_path / "a.parquet")
    reader = reader_of(path, 2**30)
    run(reader, 0, 0)
    assert len(stored := pickle.dumps(reader)) < 100_000
    del reader
    assert run(pickle.loads(stored), 0, 9000) == table.slice(9000, 1500).to_pydict()


@pytest.mark.parametrize(("buffer", "groups_kept"), [(620_000, 0), (850_000, 1), (1_100_000, 2)])
def test_a_loader_keeps_only_what_its_windows_leave(buffer, groups_kept, tmp_path, monkeypatch):
    """The data makes two windows of 600 kB, and a group's dictionaries take 320 kB."""
    write(path := tmp_path / "a.parquet")
    reserved, reserve = [], dictionaries.reserve
    monkeypatch.setattr(dictionaries, "reserve", lambda one: reserved.append(one) or reserve(one))
    loader = LoaderBase(Dataset(path), 1000, shuffle=True, seed=0, buffer_size=buffer)
    for _ in range(2):
        batches = [features for features, _ in loader]
        ids, thirds = (
            np.concatenate([one[name].values for one in batches]) for name in ("id", "third")
        )
        assert sorted(ids) == list(range(ROWS))
        np.testing.assert_array_equal(thirds, np.where(ids % 1000 == 999, np.nan, ids / 3))
    assert len(reserved) == groups_kept


@pytest.mark.parametrize(("graph", "groups_kept"), [(None, 0), (["word"] >> ops.HashBucket(9), 2)])
def test_the_room_that_codes_leave_is_for_dictionaries_too(
    graph, groups_kept, tmp_path, monkeypatch
):
    """Two windows of 30,000 rows have 12 bytes less a row, and a dictionary takes 320 kB."""
    words = pa.table({"word": [f"{row:012}" for row in range(ROWS)]})
    pq.write_table(words, path := tmp_path / "a.parquet", GROUP_ROWS)
    reserved, reserve = [], dictionaries.reserve
    monkeypatch.setattr(dictionaries, "reserve", lambda one: reserved.append(one) or reserve(one))
    list(LoaderBase(Dataset(path), 1000, shuffle=True, buffer_size=730_000, transforms=graph))
    assert len(reserved) == groups_kept
