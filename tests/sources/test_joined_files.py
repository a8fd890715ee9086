import io
import struct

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


def written_by_pyarrow(table):
    with pa.ipc.new_file(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, 30)
    return sink.getvalue()


def written_by_polars(table):
    return pytest.importorskip("polars").from_arrow(table).write_ipc(None).getvalue()


@pytest.mark.parametrize("protocol", ["file", "memory"])
@pytest.mark.parametrize("written", [written_by_pyarrow, written_by_polars])
@pytest.mark.parametrize("last_rows", [100, 0])
def test_joined_arrow_files_are_refused_from_any_writer_and_store(
    tmp_path, protocol, written, last_rows
):
    store = pytest.importorskip("fsspec").filesystem(protocol)
    table = pa.table({"id": range(100), "name": pa.array(["a", "b"] * 50).dictionary_encode()})
    parts = written(table), written(table.slice(0, last_rows))
    for name, content in zip(["a", "b", "joined"], [*parts, b"".join(parts)], strict=True):
        store.pipe(f"{tmp_path}/{name}.arrow", content)
    assert Dataset([f"{protocol}://{tmp_path}/{name}.arrow" for name in "ab"]).num_rows == (
        100 + last_rows
    )
    with pytest.raises(ValueError, match=r"joined\.arrow .* joined end to end"):
        Dataset(f"{protocol}://{tmp_path}/joined.arrow")


@pytest.mark.parametrize("listed", [0, 3])
def test_an_arrow_footer_that_leaves_out_batches_is_refused(tmp_path, listed):
    content = written_by_pyarrow(pa.table({"id": range(100)}))
    first_batch = 8 + len(pa.schema({"id": pa.int64()}).serialize())
    before, found, after = content.rpartition(struct.pack("<Iq", 4, first_batch))
    assert found
    (tmp_path / "a.arrow").write_bytes(before + struct.pack("<Iq", listed, first_batch) + after)
    assert pa.ipc.open_file(tmp_path / "a.arrow").read_all().num_rows == 30 * listed
    with pytest.raises(ValueError, match=r"a\.arrow .* footer leaves out"):
        Dataset(tmp_path / "a.arrow")
