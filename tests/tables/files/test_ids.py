import bz2
import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Schema
from merlin.loader.ops import Categorify
from tests.graph.running import apply


def write_parts(folder, parts):
    for number, ids in parts.items():
        pq.write_table(pa.table({"item": ids}), folder / f"part-{number}.parquet")


@pytest.mark.parametrize("pattern", ["", "part-*"])
def test_a_parquet_folder_is_one_vocabulary_in_natural_order(tmp_path, pattern):
    empty = pa.array([], pa.string())
    write_parts(tmp_path, {0: empty, 2: pa.array([7, 5], pa.int32()), 10: [2**40]})
    (tmp_path / "_SUCCESS").touch()
    assert apply(Categorify(tmp_path / pattern), [2**40, 7, 5, 6]).to_list() == [3, 1, 2, 0]


@pytest.mark.parametrize(("name", "pack"), [("v.txt.gz", gzip.compress), ("v.txt", bz2.compress)])
def test_a_vocabulary_may_be_compressed(tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack("café\n\n007\n".encode()))
    assert apply(Categorify(tmp_path / name), ["007", "", "café", "7"]).to_list() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("v.txt.gz", gzip.compress(b"a\nb\n", mtime=0)[:-9], "v.txt.gz: it is cut short"),
        ("v.parquet", b"PAR1 and no more", "v.parquet is not a whole Parquet file"),
        ("v.txt", b"", "v.txt: it holds no ids"),
        ("v.txt", b"\r\n\n", "v.txt: it holds no ids"),
        ("v.txt", b"tea\ncaf\xe9\n", "v.txt: line 2 is not UTF-8. Save it"),
        ("v.csv", b"id\n1\n", "Cannot read ids from .*v.csv"),
    ],
)
def test_an_unreadable_file_is_named_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Categorify(tmp_path / name)


@pytest.mark.parametrize("parts", [{0: [1], 1: ["a"]}, {0: [2**53 + 1], 1: [2.0]}])
def test_files_whose_ids_share_no_type_are_refused(tmp_path, parts):
    write_parts(tmp_path, parts)
    with pytest.raises((TypeError, ValueError), match="the ids in"):
        Categorify(tmp_path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_categorical_column_is_read_without_its_pandas_index(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame({"word": ["b", "a"]}, [7, 3], dtype="category")
    frame.to_parquet(tmp_path / "v.parquet")
    assert apply(Categorify(tmp_path / "v.parquet"), ["a", "b"]).to_list() == [2, 1]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_vocabulary_may_lie_beside_the_schema_of_other_data(tmp_path):
    Schema(["user", "clicked"]).save(folder := tmp_path / "day=3")
    write_parts(folder, {0: [7, 5]})
    assert apply(Categorify(folder / "part-0.parquet"), [5, 7]).to_list() == [2, 1]


def test_a_space_at_the_end_of_an_id_is_refused(tmp_path):
    (path := tmp_path / "words.txt").write_text(" \nhip hop\njazz \n")
    with pytest.raises(ValueError, match=r"words\.txt.*line 3 ends in a space"):
        Categorify(path)
    path.write_text(" \nhip hop\njazz\n")
    assert apply(Categorify(path), [" ", "hip hop", "jazz ", "jazz"]).to_list() == [1, 2, 0, 3]
