import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset
from merlin.loader.dataset.dataset import contents_of
from tests.dataset.reading import read

ROWS = np.arange(70_000)
TABLE = pa.table(
    {
        "kind": pa.array(ROWS % 3).dictionary_encode(),
        "s": pa.StructArray.from_arrays([ROWS], ["id"]),
    }
)


@pytest.fixture(params=[pa.ipc.new_file, pa.ipc.new_stream])
def save(request, tmp_path):
    def save(table, compression=None):
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with request.param(tmp_path / "a.arrow", table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=1000)
        return tmp_path / "a.arrow"

    return save


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_small_batches_are_read_in_groups(save, compression):
    dataset = pickle.loads(pickle.dumps(Dataset(save(TABLE, compression), columns=["s", "kind"])))
    reader = contents_of(dataset).reader(dataset.schema)
    assert reader.group_rows == [65_000, 5_000]
    for name, expected in ("s.id", ROWS), ("kind", ROWS % 3):
        assert (np.concatenate([reader.read(group)[name] for group in (0, 1)]) == expected).all()


def test_a_file_may_have_no_rows(save):
    assert read(Dataset(save(TABLE.schema.empty_table()))) == {"kind": [], "s.id": []}


@pytest.mark.parametrize("lost", [8, 100])
def test_a_truncated_file_is_named_at_once(save, lost):
    path = save(TABLE[:10])
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(ValueError, match=r"a\.arrow is not a whole Arrow IPC file"):
        Dataset(path)


def test_damaged_offsets_are_an_error(save):
    path = save(pa.table({"x": ["a" * 77, "b" * 22, "c"]}))
    good, bad = (np.array([0, middle, 99], "<i4").tobytes() for middle in (77, 2**30))
    path.write_bytes(path.read_bytes().replace(good, bad))
    with pytest.raises(ValueError, match=r"a\.arrow"):
        read(Dataset(path))


def test_rows_after_the_end_of_a_stream_are_not_lost_in_silence(tmp_path):
    with open(tmp_path / "a.arrows", "wb") as file:
        for _ in range(2):
            with pa.ipc.new_stream(file, TABLE.schema) as writer:
                writer.write_table(TABLE[:3])
    with pytest.raises(ValueError, match=r"a\.arrows .*more bytes follow"):
        Dataset(tmp_path / "a.arrows")
