import pytest

from merlin.loader import ColumnSelector
from merlin.loader.ops import Rename
from tests.graph.running import load, make_loader, steps_of

DATA = {"a": [1], "b": [2], "y": [3]}


def as_lists(batch):
    return [(name, column.to_list()) for name, column in batch.items()]


def test_columns_keep_their_places_and_can_swap_names():
    result = load(DATA, [Rename({"a": "b", "b": "a"})])
    assert as_lists(result) == [("b", [1]), ("a", [2]), ("y", [3])]


def test_a_function_renames_the_chosen_columns():
    assert list(load(DATA, [Rename(str.upper, columns=["a", "y"])])) == ["A", "b", "Y"]


@pytest.mark.parametrize("selected", [["a", "y"], ["a"]])
def test_a_renamed_target_is_the_only_target_in_every_branch(selected):
    graph = (ColumnSelector(selected) >> Rename({"y": "label"})) + ColumnSelector("b")
    loader = make_loader(DATA, graph, targets="y")
    assert loader.output_schema.column_names == ["a", "label", "b"]
    assert steps_of(loader)[0][1].tolist() == [3]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [({"a": "b"}, "already a column 'b'"), ({"c": "d"}, "no column 'c'"), ({"a": 1}, "string")],
)
def test_mistakes_are_found_up_front(mapping, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_loader(DATA, [Rename(mapping)])


@pytest.mark.parametrize("arguments", [{"f": str.upper}, {"name": "A"}, {"postfix": "_in"}])
def test_nvtabulars_spellings(arguments):
    expected = "a_in" if "postfix" in arguments else "A"
    assert as_lists(load(DATA, ["a"] >> Rename(**arguments))) == [(expected, [1])]


def test_there_is_one_way_to_name_each_column():
    with pytest.raises(TypeError, match="exactly one"):
        Rename(postfix="_in", name="b")
    with pytest.raises(ValueError, match="renames one column"):
        load(DATA, ["a", "b"] >> Rename(name="c"))
