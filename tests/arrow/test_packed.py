import json
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase
from tests.dataset.reading import notes, read, write

VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


def dense(*values):
    return {"type": 1, "values": values}


def sparse(size, indices, values):
    return {"type": 0, "size": size, "indices": indices, "values": values}


def vectors(tmp_path, rows, kind=VECTOR):
    return write(tmp_path / "a.parquet", {"x": pa.array(rows, kind)}, row_group_size=3)


def test_sparks_sparse_vectors_are_filled_in(tmp_path):
    path = vectors(tmp_path, [dense(1, 2, 3), sparse(3, [2], [9]), None, sparse(3, [], [])])
    expected = [[1, 2, 3], [0, 0, 9], [], [0, 0, 0]]
    alone = Dataset(path, columns="x.values")
    for dataset in Dataset(path), alone, Dataset(pq.read_table(path)):
        assert read(dataset)["x.values"] == expected
        assert read(dataset.to_parquet(tmp_path / "copy", overwrite=True))["x.values"] == expected
    assert read(Dataset(path))["x.indices"] == [[], [0, 1, 2], [], [0, 1, 2]]
    ((batch, _),) = LoaderBase(alone, 4, shuffle=True)
    assert sorted(batch["x.values"].to_list()) == sorted(expected)


def test_lists_of_vectors_are_filled_in_too(tmp_path):
    path = vectors(tmp_path, [[sparse(2, [0], [4]), dense(5, 6)], []], pa.list_(VECTOR))
    assert read(Dataset(path, columns="x.values")) == {"x.values": [[[4, 0], [5, 6]], []]}


def test_a_long_sparse_vector_stays_sparse_and_needs_its_indices(tmp_path):
    path = vectors(tmp_path, [dense(1)] * 4 + [sparse(2**30, [7], [9])])
    found = read(Dataset(path))
    assert (found["x.indices"][4], found["x.values"][4]) == ([7], [9])
    alone = Dataset(path, columns="x.values")
    for use in lambda: LoaderBase(alone, 1), lambda: alone.to_parquet(tmp_path / "copy"):
        with pytest.raises(ValueError, match=r"'x\.indices'\. Read that column too"):
            use()


@pytest.mark.parametrize("row", [sparse(3, [3], [9]), sparse(3, [-1], [9]), sparse(3, [1], [])])
def test_a_faulty_sparse_vector_is_an_error(tmp_path, row):
    with pytest.raises(ValueError, match="indices do not fit") as error:
        read(Dataset(vectors(tmp_path, [row])))
    assert "a.parquet" in notes(error)


def ray_file(tmp_path, rows, shape, name="ray.data.arrow_tensor_v2", lists=pa.large_list):
    marks = {"ARROW:extension:name": name, "ARROW:extension:metadata": shape}
    schema = pa.schema([pa.field("x", lists(pa.float32()), metadata=marks)])
    pq.write_table(pa.table({"x": rows}, schema), tmp_path / "a.parquet")
    return tmp_path / "a.parquet"


@pytest.mark.parametrize("shape", [(6,), (2, 3), (3, 1, 2)])
@pytest.mark.parametrize("form", [(), ("ray.data.arrow_tensor", pa.list_)])
def test_rays_tensors_have_their_shape(tmp_path, shape, form):
    tensors = np.arange(24, dtype=np.float32).reshape(4, *shape)
    dataset = Dataset(ray_file(tmp_path, tensors.reshape(4, 6).tolist(), json.dumps(shape), *form))
    for one in dataset, dataset.to_parquet(tmp_path / "copy"):
        assert one.schema["x"].shape == (None, *shape)
        assert read(one)["x"] == tensors.tolist()
        ((batch, _),) = LoaderBase(one, 4, shuffle=True)
        assert sorted(batch["x"].to_list()) == tensors.tolist()


def test_a_null_tensor_is_null_and_a_short_one_an_error(tmp_path):
    path = ray_file(tmp_path, [None, [1, 2]], "[2, 1]")
    with warnings.catch_warnings(action="ignore"):
        assert read(Dataset(path))["x"] == [[[None], [None]], [[1], [2]]]
    with pytest.raises(ValueError, match="does not have 2 values"):
        read(Dataset(ray_file(tmp_path, [[1]], "[2, 1]")))


def test_a_pickled_shape_is_never_loaded(tmp_path):
    with pytest.warns(UserWarning, match="pickle"):
        assert read(Dataset(ray_file(tmp_path, [[1, 2]], b"\x80\x05K\x02\x85.")))["x"] == [[1, 2]]
