"""cuDF's frames and its Parquet decoder, against Arrow's."""

import importlib.util

import pyarrow as pa
import pytest

from merlin.loader import Dataset
from merlin.loader.dataset.dataset import contents_of
from tests.device.samples import assert_same_batches, table

OPTIONS = {"targets": "label", "fill_null": {"item": 7, "history": 0, "price": -1}}


@pytest.fixture
def cudf(gpu):
    return pytest.importorskip("cudf")


@pytest.mark.skipif(importlib.util.find_spec("cudf") is not None, reason="cuDF is installed")
def test_the_engine_says_how_to_install_cudf(files):
    with pytest.raises(ModuleNotFoundError) as caught:
        Dataset(files, engine="cudf")
    assert "pip install cudf" in caught.value.__notes__[0]


def test_the_engine_is_refused_for_data_in_memory():
    with pytest.raises(ValueError, match="engine='cudf' reads Parquet files"):
        Dataset({"id": [1]}, engine="cudf")


@pytest.mark.gpu
@pytest.mark.parametrize("filters", [None, [("id", ">", 30)]])
def test_parquet_gives_the_hosts_batches(cudf, files, filters):
    host, moved = (Dataset(files, each, filters=filters, **OPTIONS) for each in (None, "cudf"))
    assert_same_batches(host, moved, shuffle=True, buffer_size=1)


@pytest.mark.gpu
def test_numbers_and_their_lists_are_decoded_on_the_gpu(cudf, files):
    source, names = (
        contents_of(Dataset(files, "cudf")).source.parts[0],
        ["item", "price", "flag", "history"],
    )
    with source.device.active():
        assert list(source.read_on_device(0, names)) == names


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [101, 70_000])
def test_a_frame_gives_the_batches_of_its_arrow_table(cudf, rows):
    source = table(rows, text=True).drop_columns("point")  # cuDF has no fixed-size lists.
    frame = cudf.DataFrame.from_arrow(source)
    assert_same_batches(Dataset(source, **OPTIONS), Dataset(frame, **OPTIONS), 999, shuffle=True)


@pytest.mark.gpu
def test_null_lists_of_a_sliced_frame_are_empty(cudf):
    source = pa.table({"a": [[9], [1, None], None, [], [2]], "b": [None, True, None, False, True]})
    frame = cudf.DataFrame.from_arrow(source).iloc[1:]
    assert_same_batches(Dataset(source[1:], fill_null=1), Dataset(frame, fill_null=1), 3)


@pytest.mark.gpu
def test_the_loader_allocates_from_cupys_pool_after_cudf_is_imported(cudf, gpu):
    with gpu.active() as cupy:
        before = cupy.get_default_memory_pool().used_bytes()
        array = cupy.zeros(1 << 20)
        assert cupy.get_default_memory_pool().used_bytes() - before >= array.nbytes


@pytest.mark.gpu
def test_filtered_dask_partitions_gain_no_index_column(cudf):
    frame = pytest.importorskip("dask_cudf").from_cudf(cudf.DataFrame({"id": range(9)}), 2)
    assert Dataset(frame[frame["id"] % 4 < 2]).schema.column_names == ["id"]
