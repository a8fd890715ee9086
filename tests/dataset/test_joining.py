"""`Dataset([a, b])`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, LoaderBase, Tags
from tests.dataset.reading import read, write


def held(data):
    return {name: one.values.tolist() for name, one in LoaderBase(data, 99).peek()[0].items()}


def test_each_part_keeps_its_options(tmp_path):
    (tmp_path / "a.txt").write_text("1|007|x\n2|008|y\n")
    names = ["id", "code", "other"]
    text = Dataset(
        tmp_path / "a.txt",
        sep="|",
        names=names,
        columns=names[:2],
        dtypes={"code": "i2"},
        cache_dir=tmp_path,
    )
    stored = write(tmp_path / "b.parquet", {"code": ["9", "10"], "id": [3, 4]})
    files = Dataset(stored, dtypes={"code": "int32"}, filters=[("id", ">", 3)], targets="id")
    joined = Dataset([text, files, Dataset({"id": [5], "code": np.array([1], np.int8)})])
    assert read(joined) == {"id": [1, 2, 4, 5], "code": [7, 8, 10, 1]}
    assert joined.schema["code"].dtype == np.int32
    assert Tags.TARGET in joined.schema["id"].tags
    assert read(Dataset([joined], columns="code", filters=[("code", "<", 8)])) == {"code": [7, 1]}


def test_the_parts_nulls_stay_nulls_and_hold_one_fill():
    columns = {"a": [None, 1], "b": [None, 1.0], "c": [[None], [1]], "d": pa.nulls(2)}
    parts = [Dataset(columns, fill_null={"a": -1, "b": 5}), Dataset(columns, fill_null={"a": -1})]
    parts.append(Dataset(columns, fill_null={"c": 6, "d": 7}))
    joined = Dataset(parts)
    assert held(joined) == {"a": [-1, 1] * 3, "b": [5, 1] * 3, "c": [6, 1] * 3, "d": [7, 7] * 3}
    assert read(joined)["b"] == [None, 1] * 3
    assert joined.filter([("b", "is", None)]).num_rows == 3


def test_fills_that_differ_need_a_choice():
    parts = [Dataset({"a": [None, 1], "b": [1, 2]}, fill_null={"a": fill}) for fill in (-1, 5)]
    with pytest.raises(ValueError, match=r"'a' with different values, \[-1, 5\].*fill_null="):
        Dataset(parts)
    assert held(Dataset(parts, fill_null=9))["a"] == [9, 1, 9, 1]
    assert held(Dataset(parts, columns="b")) == {"b": [1, 2, 1, 2]}


def test_times_take_the_finer_unit():
    parts = [Dataset({"at": np.array([1], f"M8[{unit}]")}) for unit in ("s", "ms")]
    assert read(Dataset(parts)) == {"at": [1000, 1]}


def test_the_parts_may_come_from_an_iterator():
    assert read(Dataset(map(Dataset, [{"id": [2]}, {"id": [1]}]))) == {"id": [2, 1]}


def test_writing_keeps_structs_and_spares_the_parts_files(tmp_path):
    rows = {"user": [{"age": 30}]}
    joined = Dataset([Dataset(write(tmp_path / "in" / "a.parquet", rows).parent), Dataset(rows)])
    joined.to_parquet(tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"user": [{"age": 30}] * 2}
    with pytest.raises(ValueError, match="in"):
        joined.to_parquet(tmp_path / "in", overwrite=True)
    assert (tmp_path / "in" / "a.parquet").exists()


def test_null_vectors_stay_in_place_beside_ragged_lists(tmp_path):
    vectors = pa.table({"v": pa.array([None, [1, 2]], pa.list_(pa.int64(), 2))})
    joined = Dataset([Dataset(vectors), Dataset({"v": [[3]]})])
    assert read(joined.to_parquet(tmp_path / "out"))["v"][1:] == [[1, 2], [3]]


def test_parts_that_disagree_are_named():
    one, other = Dataset({"id": [1], "extra": [2]}), Dataset({"id": ["2"]})
    with pytest.raises(ValueError, match=r"Only some .* \['extra'\]"):
        Dataset([one, other])
    with pytest.raises(
        ValueError, match="int64 in data set 0 of the list but string in data set 1"
    ):
        Dataset([one, other], columns="id")
    assert read(Dataset([one, other], columns="id", dtypes={"id": "int64"})) == {"id": [1, 2]}
    with pytest.raises(TypeError, match="make a Dataset of each"):
        Dataset([one, "more.parquet"])
