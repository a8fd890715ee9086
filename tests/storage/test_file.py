import os
import shutil
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from merlin.loader import Dataset, LoaderBase
from tests.dataset.reading import read, write


@pytest.fixture
def opened(tmp_path):
    dataset = Dataset(path := write(tmp_path / "a.parquet", {"a": [1, 2, 3]}))
    time.sleep(0.02)  # The clock of a file system ticks slowly.
    return dataset, path


@pytest.mark.parametrize("put", [shutil.copy2, os.replace])
def test_a_replacement_with_the_same_size_and_time_is_noticed(put, opened, tmp_path):
    (dataset, path), other = opened, write(tmp_path / "b.parquet", {"a": [3, 2, 1]})
    shutil.copystat(path, other)
    assert os.path.getsize(other) == os.path.getsize(path)
    put(other, path)
    with pytest.raises(OSError, match="has changed since the Dataset was made"):
        read(dataset)


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, compression="none"),
    "arrow": lambda table, path: feather.write_feather(table, path, "uncompressed"),
}
READERS = {
    "in order": lambda dataset: list(LoaderBase(dataset, 2)),
    "shuffled": lambda dataset: list(LoaderBase(dataset, 2, shuffle=True)),
    "in small windows": lambda dataset: list(LoaderBase(dataset, 2, buffer_size=64)),
    "as a frame": Dataset.compute,
    "to filter": lambda dataset: dataset.filter([("a", "<", 50)]),
}


@pytest.mark.parametrize("column", [range(100), list(map(str, range(100)))], ids=["ids", "text"])
@pytest.mark.parametrize("way", READERS)
@pytest.mark.parametrize("format", WRITERS)
def test_every_way_of_reading_notices_other_rows_of_the_same_size(format, way, column, tmp_path):
    table, path = pa.table({"a": column}), tmp_path / f"rows.{format}"
    WRITERS[format](table, path)
    dataset = Dataset(path, dtypes={"a": "int64"})
    WRITERS[format](table[::-1], path)
    os.utime(path, (0, 0))
    with pytest.raises(OSError, match="has changed since the Dataset was made"):
        READERS[way](dataset)


def test_other_rights_or_a_new_link_are_no_change(opened, tmp_path):
    dataset, path = opened
    os.chmod(path, 0o400)
    os.link(path, tmp_path / "backup")
    assert read(dataset) == {"a": [1, 2, 3]}
