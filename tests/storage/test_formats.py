import re
import struct
import warnings

import pytest

from merlin.loader import Dataset, Schema
from tests.dataset.reading import ids, write


@pytest.mark.parametrize(
    "name", ["part-1.avro", "part-1.parquet.gz", "part-1.xyz", "part-1.snappy"]
)
def test_a_file_of_an_unknown_kind_beside_data_is_named(tmp_path, name):
    write(tmp_path / "part-0.parquet", {"id": [0]})
    (tmp_path / name).write_bytes(b"\x1f\x8b rows")
    with pytest.raises(ValueError, match=name):
        Dataset(tmp_path)
    assert ids(Dataset(tmp_path, "parquet")) == [0]


@pytest.mark.parametrize(
    ("first", "other", "by_engine"),
    [
        ("day1.json", "notes.txt", [1]),
        ("day1.jsonl", "notes.txt", [1]),
        ("day1.parquet", "day2.txt", [1]),
        ("day1.parquet", "day2.csv", [1]),
        ("day1.csv", "day2.json", [1]),
        ("day1.csv", "day2.txt", [1, 2]),
        ("day_0.csv", "day_1.gz", [1, 2]),
    ],
)
def test_files_of_several_kinds_are_refused_with_remedies_that_work(
    tmp_path, first, other, by_engine
):
    (folder := tmp_path / "days").mkdir()
    for number, name in enumerate([first, other], 1):
        text = f'{{"id": {number}}}' if ".json" in name else f"id\n{number}\n"
        (folder / name).write_text(text)
    if first.endswith("parquet"):
        write(folder / first, {"id": [1]})
    with pytest.raises(ValueError, match=f"{first} and .*{other}") as error:
        Dataset(folder)
    pattern, engine = re.findall('"(.*?)"', str(error.value))
    assert ids(Dataset(pattern, cache_dir=tmp_path)) == [1]
    assert ids(Dataset(folder, engine, cache_dir=tmp_path)) == by_engine


def test_a_table_of_states_is_data(tmp_path):
    for number, name in enumerate(["city.json", "state.json"]):
        (tmp_path / name).write_text(f'{{"id": {number}}}')
    assert ids(Dataset(tmp_path, cache_dir=tmp_path / ".cache")) == [0, 1]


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


def test_a_schema_file_for_other_data_is_refused(tmp_path):
    path = write(tmp_path / "a.parquet", {"id": [0], "price": [1.5]})
    Schema(["id", "genre"]).save(tmp_path)
    with pytest.raises(ValueError, match=r"other data.*'genre'.*'price'"):
        Dataset(path)
    with warnings.catch_warnings(action="error"):
        Dataset(path, columns=["id", "price"])
        for names in ["id"], ["id", "price", "genre"]:
            Schema(names).save(tmp_path)
            assert Dataset(path).schema.column_names == names[:2]
