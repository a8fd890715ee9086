import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from merlin.loader import Dataset, Tags, Vocabulary, Workflow
from merlin.loader.ops import AddTags, Categorify, CountEncoding, Padding, Rename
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


def test_codes_from_0_leave_unknown_ids_the_code_after_the_last():
    workflow = Workflow(["x"] >> Categorify(start=0)).fit({"x": [7, 7, 8]})
    assert workflow.transform({"x": [7, 8, 9, None]})["x"].to_list() == [0, 1, 2, 2]
    assert workflow.decode("x", [0, 1, 2]) == [7, 8, None]
    assert workflow.output_schema["x"].int_domain[:2] == (0, 2)


@pytest.mark.parametrize("shared", [None, "x"])
@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ({"start": 0}, [0, 1, 3, 4, 2, 2]),
        ({"start": 0, "unknown": 2}, [0, 1, 3, 4, 2, 2]),
        ({"start": 0, "unknown": 0}, [0, 1, 3, 4, 0, 2]),
        ({"start": 0, "unknown": 3, "null_code": 2}, [0, 1, 4, 5, 3, 2]),
        ({"unknown": 4}, [1, 2, 3, 5, 4, 0]),
    ],
)
def test_partial_fit_passes_over_the_codes_of_unknown_ids_and_nulls(
    codes, expected, shared, tmp_path
):
    workflow = Workflow(["x"] >> Categorify(**codes, shared=shared)).fit({"x": [7, 7, 8]})
    workflow.partial_fit({"x": [5]}).save(tmp_path)
    workflow = Workflow.load(tmp_path).partial_fit({"x": [6]})
    assert workflow.transform({"x": [7, 8, 5, 6, 99, None]})["x"].to_list() == expected
    assert workflow.decode("x", [*expected[:4], expected[5]]) == [7, 8, 5, 6, None]
    assert workflow.output_schema["x"].int_domain.max == max(expected)


def with_history(items, first_row=0):
    log = Dataset({"user": [1] * len(items), "item": items, "time": range(len(items))})
    rows = log.with_history("item", "user", "time", 9)
    return Dataset(rows, filters=[("time", ">=", first_row)])


@pytest.mark.parametrize("shared", [None, "item"])
@pytest.mark.parametrize("name", [int, str])
def test_a_history_has_the_codes_of_its_column_and_counts_nothing_again(shared, name):
    rows = with_history(list(map(name, [4, 5, 6, 7, 7, 6, 7])), first_row=1)
    graph = ["item_history", "item"] >> Categorify(shared=shared)
    vocabulary = Workflow(graph).fit(rows).vocabulary("item_history")
    assert (list(vocabulary), list(vocabulary.counts)) == ([*map(name, [7, 6, 4, 5])], [3, 2, 1, 1])
    assert Vocabulary.count(rows, ["item", "item_history"]) == vocabulary
    graph = ["item", "item_history"] >> Categorify(min_count=2, shared=shared)
    workflow = Workflow(graph).fit(rows).partial_fit(with_history(list(map(name, [8, 9, 9]))))
    ids = list(map(name, [4, 5, 6, 7, 8, 9]))
    served = workflow.transform({"item": ids, "item_history": ids})
    assert served["item"].to_list() == served["item_history"].to_list()[0] == [0, 0, 2, 1, 0, 3]


@pytest.mark.parametrize("as_target", [False, True])
def test_a_history_knows_its_column_when_another_branch_renames_it(as_target):
    pytest.importorskip("duckdb")
    log = Dataset({"user": [1] * 4, "item": [9, 8, 7, 7], "time": range(4)})
    rows = log.with_history("item", "user", "time", 3)
    renamed = ["item"] >> Rename(name="first") >> Rename(name="next")
    renamed = renamed >> AddTags([Tags.TARGET]) if as_target else renamed
    workflow = Workflow((renamed + (["item_history"] >> Padding(1))) >> Categorify()).fit(rows)
    served = workflow.transform({"item": [7, 8, 9], "item_history": [[7], [8], [9]]})
    assert served["next"].to_list() == [1, 2, 3]
    assert served["item_history"].to_list() == [[1], [2], [3]]


def test_a_history_has_the_counts_of_its_column():
    workflow = Workflow(["item", "item_history"] >> CountEncoding()).fit(with_history([4, 5, 5]))
    served = workflow.transform({"item": 4, "item_history": [4, 5]})
    assert served["CE_item_history"].to_list() == [[1, 2]]


def test_a_history_cannot_have_limits_of_its_own():
    graph = ["item", "item_history"] >> Categorify(min_count={"item_history": 2})
    with pytest.raises(ValueError, match="shares the vocabulary of 'item'"):
        Workflow(graph).fit(with_history([4, 5]))


def test_codes_are_not_encoded_again_unless_that_is_asked_for():
    data, codes = Dataset({"x": [70, 80, 80]}), ["x"] >> Categorify()
    workflow = Workflow(codes).fit(data)
    encoded = workflow.transform(data)
    for use in (
        lambda: make_loader(encoded, workflow),
        lambda: workflow.transform(encoded),
        lambda: workflow.partial_fit(encoded),
        lambda: make_loader(encoded, ["x"] >> Categorify([70, 80])),
        lambda: Workflow(codes >> Categorify()).fit(data),
    ):
        with pytest.raises(ValueError, match="'x' holds the codes of Categorify"):
            use()
    again = Workflow(["x"] >> Categorify(min_count=2, takes_codes=True)).fit(encoded)
    assert load(encoded, again)["x"].to_list() == [0, 1, 1]
