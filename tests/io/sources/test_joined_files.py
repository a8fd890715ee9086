import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset


@pytest.mark.parametrize("write_page_index", [False, True])
def test_parquet_files_joined_end_to_end_are_refused(tmp_path, write_page_index):
    parts = [tmp_path / "a.parquet", tmp_path / "b.parquet"]
    for path, ids in zip(parts, [range(100), range(100, 200)], strict=True):
        pq.write_table(pa.table({"id": ids}), path, 30, write_page_index=write_page_index)
    joined = tmp_path / "joined.parquet"
    joined.write_bytes(b"".join(path.read_bytes() for path in parts))
    assert Dataset(parts).num_rows == 200
    with pytest.raises(ValueError, match=r"joined\.parquet is several Parquet files"):
        Dataset(joined)
