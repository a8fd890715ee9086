import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase
from tests.dataset.reading import values_of, write


@pytest.mark.parametrize("dropped", [[0], [99], [1, 2, 3, 50, 98], range(0, 100, 4), range(60)])
def test_lists_keep_their_items_and_nulls_when_rows_are_dropped(tmp_path, dropped):
    rng = np.random.default_rng(0)
    ragged = [
        [None if item < 2 else item for item in rng.integers(9, size=id % 5)] for id in range(100)
    ]
    columns = {"id": range(100), "ragged": pa.array(ragged, pa.list_(pa.int16()))}
    columns["pairs"] = pa.array([[id, None] for id in range(100)], pa.list_(pa.float64(), 2))
    path = write(tmp_path / "a.parquet", columns, row_group_size=50)
    [(batch, _)] = LoaderBase(Dataset(path, filters=[("id", "not in", dropped)], fill_null=0), 100)
    expected = pa.table(columns).take([id for id in range(100) if id not in dropped])
    assert {name: values_of(column) for name, column in batch.items()} == expected.to_pydict()
