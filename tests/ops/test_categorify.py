import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader.ops import Categorify, Padding
from tests.graph.running import apply, load, make_loader, with_nulls

WORDS = ["drama", "café noir", "007"]


def test_codes_follow_the_vocabulary():
    assert apply(Categorify([5, 3, 4]), [4, 5, 9, 4, 3]).to_list() == [3, 1, 0, 3, 2]


def test_padding_and_unknown_ids_can_have_codes_of_their_own():
    graph = ["x"] >> Padding(3) >> Categorify(["", "a"], start=2, unknown=1)
    assert load({"x": [["a", "?"], [""]]}, graph)["x"].to_list() == [[3, 1, 0], [2, 0, 0]]


def test_a_null_never_holds_the_code_of_a_real_id():
    result = apply(Categorify([0, 5], start=0, unknown=-1), [0, None, 7])
    assert (result.to_list(), with_nulls(result)) == ([0, -1, -1], [0, None, -1])


def test_ids_are_compared_by_value_across_types():
    vocabulary = np.array([2**64 - 1, 7], "uint64")
    assert apply(Categorify(vocabulary), np.array([-1, 7], "int8")).to_list() == [0, 2]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("v.npy", lambda path: np.save(path, np.array(WORDS))),
        ("v.parquet", lambda path: pq.write_table(pa.table({"w": WORDS}), path, row_group_size=2)),
        ("v.txt", lambda path: path.write_bytes("\n".join(WORDS).encode())),
        ("v.TXT", lambda path: path.write_bytes("\r\n".join([*WORDS, ""]).encode("utf-8-sig"))),
        ("v.txt", lambda path: path.write_bytes("\r\n".join([*WORDS, "", ""]).encode("utf-16"))),
    ],
)
def test_a_vocabulary_is_read_from_a_file(tmp_path, name, write):
    write(tmp_path / name)
    result = apply(Categorify(tmp_path / name), ["007", "", "drama", "café noir"])
    assert result.to_list() == [3, 0, 1, 2]


def test_an_unusable_file_is_named(tmp_path):
    pq.write_table(pa.table({"id": [1], "count": [2]}), tmp_path / "wide.parquet")
    (tmp_path / "latin.txt").write_bytes("café".encode("latin-1"))
    (tmp_path / "cut.parquet").write_bytes(b"PAR1")
    for name in ["wide.parquet", "latin.txt", "cut.parquet", "ids.xlsx", "absent.txt"]:
        with pytest.raises((ValueError, FileNotFoundError), match=name):
            Categorify(tmp_path / name)


def test_a_repeated_id_is_refused():
    with pytest.raises(ValueError, match="'a' twice"):
        Categorify(["a", "b", "a"])


def test_the_wrong_kind_of_id_is_refused_up_front():
    with pytest.raises(TypeError, match="'x' holds integers, but vocabulary holds strings"):
        make_loader({"x": [1]}, ["x"] >> Categorify(["1"]))


@pytest.mark.parametrize("history", [[[]], [[None]]])
def test_a_request_without_ids_suits_a_vocabulary_of_strings(history):
    graph = ["x"] >> Padding(2) >> Categorify(WORDS)
    assert graph.transform({"x": history})["x"].to_list() == [[0, 0]]


def test_a_dict_of_codes_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match="dict of id to code"):
        Categorify({"a": 1, "b": 2})
