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


def test_joined_files_in_an_object_store_are_refused(tmp_path):
    store = pytest.importorskip("fsspec").filesystem("memory")
    pq.write_table(pa.table({"id": range(100)}), tmp_path / "a.parquet")
    store.pipe(f"{tmp_path}/joined.parquet", (tmp_path / "a.parquet").read_bytes() * 2)
    with pytest.raises(ValueError, match=r"joined\.parquet is several Parquet files"):
        Dataset(f"memory://{tmp_path}/joined.parquet")


def test_arrow_files_joined_end_to_end_are_refused(tmp_path):
    table, path = pa.table({"id": range(100), "name": ["ARROW1ARROW1"] * 100}), tmp_path / "a.arrow"
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, 30)
    assert Dataset(path).num_rows == 100
    (tmp_path / "joined.arrow").write_bytes(path.read_bytes() * 2)
    with pytest.raises(ValueError, match=r"joined\.arrow .* joined end to end"):
        Dataset(tmp_path / "joined.arrow")
