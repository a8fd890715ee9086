import numpy as np
import pyarrow as pa
import pytest

from merlin.loader.arrays import Strings

GRID = np.array([["a", ""], ["é\0", "long enough"], ["", "z"]], object)


@pytest.mark.parametrize("kind", [pa.string(), pa.large_string(), pa.binary()])
def test_a_slice_of_an_arrow_array_comes_back_the_same(kind):
    array = pa.array(["skipped", "é", "", "z"], kind)[1:]
    strings = Strings.from_arrow(array)
    assert strings.objects.tolist() == strings.to_arrow().to_pylist() == array.to_pylist()


def test_strings_are_held_as_utf8():
    strings = Strings.from_numpy(GRID)[1:2]
    assert bytes(strings.data[strings.offsets[0] : strings.offsets[1]]) == "é\0".encode()
    assert strings.nbytes == 14 + 3 * 8


@pytest.mark.parametrize("rows", [slice(1, None), slice(2, 1), slice(-1, 9)])
def test_slices_are_by_row(rows):
    np.testing.assert_array_equal(Strings.from_numpy(GRID)[rows].objects, GRID[rows], strict=True)


@pytest.mark.parametrize("rows", [[1, 0, 1], []])
def test_take_is_by_row(rows):
    taken = Strings.from_numpy(GRID)[1:].take(np.array(rows, np.int64))
    np.testing.assert_array_equal(taken.objects, GRID[1:][rows], strict=True)


def test_where_replaces_strings():
    result = Strings.from_numpy(GRID)[1:].where(GRID[1:] != "", "?")
    assert result.objects.tolist() == [["é\0", "long enough"], ["?", "z"]]


def test_objects_are_made_once_and_a_copy_has_its_own():
    strings = Strings.from_numpy(GRID)
    strings.objects[0, 0] = "changed"
    assert (strings.objects[0, 0], strings.copy().objects[0, 0]) == ("changed", "a")


@pytest.mark.parametrize("values", [["a", None], [1, 2], ["a", 1], [1, "a"], ["a", b"b"]])
def test_anything_but_one_kind_of_string_is_refused(values):
    with pytest.raises(TypeError, match="only strings or only bytes"):
        Strings.from_numpy(np.array(values, object))


def test_a_reshape_keeps_the_size():
    with pytest.raises(ValueError, match="Cannot reshape 6"):
        Strings.from_numpy(GRID).reshape((4,))
