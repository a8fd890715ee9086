import struct
import warnings

import pytest

from merlin.loader import Dataset, Schema
from tests.io.reading import ids, write


@pytest.mark.parametrize(
    "name", ["part-1.avro", "part-1.parquet.gz", "part-1.xyz", "part-1.snappy"]
)
def test_a_file_of_an_unknown_kind_beside_data_is_named(tmp_path, name):
    write(tmp_path / "part-0.parquet", {"id": [0]})
    (tmp_path / name).write_bytes(b"\x1f\x8b rows")
    with pytest.warns(UserWarning, match=name):
        assert ids(Dataset(tmp_path)) == [0]


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("train.tfrecord.gz", b"\x1f\x8b", "TFRecord"),
        ("train-00000-of-00002", struct.pack("<QI", 9, 77) + b"\n\x07", "TFRecord"),
        ("a.avro", b"Obj\x01", "Avro"),
        ("part-0", b"Obj\x01", "Avro"),
        ("a.libsvm", b"1 3:1\n", "LibSVM"),
        ("train.txt", b"1 qid:4 3:0.5 17:1e-3\n0 qid:4 1:1\n", "LibSVM"),
    ],
)
def test_formats_that_are_not_read_are_named_with_a_remedy(tmp_path, name, content, format):
    (tmp_path / name).write_bytes(content)
    for location in tmp_path, tmp_path / name:
        with pytest.raises(ValueError, match=f"{name} looks like {format}.*Convert.*parquet"):
            Dataset(location)


def test_a_schema_file_for_other_data_is_warned_of(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": [0], "price": [1.5]})
    Schema(["id", "genre"]).save(tmp_path)
    with pytest.warns(UserWarning, match="other data.*'genre'.*'price'"):
        Dataset(path)
    with warnings.catch_warnings(action="error"):
        Dataset(path, columns=["id", "price"])
        for names in ["id"], ["id", "price", "genre"]:
            Schema(names).save(tmp_path)
            assert Dataset(path).schema.column_names == names[:2]
