import os
import shutil
import time

import pytest

from merlin.loader import Dataset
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


def test_other_rights_or_a_new_link_are_no_change(opened, tmp_path):
    dataset, path = opened
    os.chmod(path, 0o400)
    os.link(path, tmp_path / "backup")
    assert read(dataset) == {"a": [1, 2, 3]}
