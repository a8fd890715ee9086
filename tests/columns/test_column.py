import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ListColumn, LoaderBase, ScalarColumn
from merlin.loader.columns.arrow import from_arrow
from merlin.loader.columns.leaves import all_offsets
from tests.graph.running import assert_same, with_nulls

LISTS = ListColumn([5, 6, 7], [0, 2, 2, 3], [True, False, True])
NESTED = ListColumn(LISTS, [0, 1, 3])


def test_a_scalar_column_is_a_series_of_fixed_shapes():
    column = ScalarColumn(np.arange(6, dtype="int8").reshape(3, 2))
    assert (len(column), column.shape, column.dtype) == (3, (3, 2), np.int8)
    assert (column.offsets, column.valid, column[-1].tolist()) == (None, None, [4, 5])
    assert np.asarray(column) is column.values


def test_a_list_column_is_a_series_of_lists():
    assert (len(LISTS), LISTS.shape, LISTS.lengths.tolist()) == (3, (3, None), [2, 0, 1])
    assert LISTS.to_list() == [row.tolist() for row in LISTS] == [[5, 6], [], [7]]
    assert ListColumn([1], np.array([0, 1], "uint8")).offsets.dtype == np.int64


def test_lists_nest():
    assert (NESTED.shape, NESTED.valid, NESTED.values) == ((2, None, None), None, LISTS)
    assert (NESTED.to_list(), NESTED[1].to_list()) == ([[[5, 6]], [[], [7]]], [[], [7]])


def test_new_values_keep_the_offsets_and_the_validity():
    vectors = LISTS.with_values(np.ones((3, 2)))
    assert (vectors.shape, vectors.offsets) == ((3, None, 2), pytest.approx(LISTS.offsets))
    assert with_nulls(vectors) == [[[1, 1], [None, None]], [], [[1, 1]]]
    words = NESTED.with_values(LISTS.with_values(["a", "b", "c"]))
    assert with_nulls(words) == [[["a", None]], [[], ["c"]]]


@pytest.mark.parametrize("name", ["values", "offsets", "valid", "other"])
def test_a_column_is_immutable(name):
    with pytest.raises(AttributeError):
        setattr(LISTS, name, None)


@pytest.mark.parametrize(
    ("given", "dtype", "expected"),
    [
        (["a\0", ""], object, ["a\0", ""]),
        (np.array([b"a"]), object, [b"a"]),
        ([2**63 + 1, 1], "uint64", [2**63 + 1, 1]),
        ([2.0**63, 1], "float64", [2.0**63, 1]),
        (np.array([1], ">i4"), "int32", [1]),
        (np.array([5], "datetime64[ms]"), "int64", [5]),
    ],
)
def test_values_are_kept_exactly(given, dtype, expected):
    column = ScalarColumn(given)
    assert (column.dtype, column.to_list()) == (dtype, expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ScalarColumn(3), "axis of rows"),
        (lambda: ScalarColumn([1, None]), "only strings"),
        (lambda: ScalarColumn(["a", 1]), "only strings"),
        (lambda: ScalarColumn([2**63, -1]), "No integer type"),
        (lambda: ScalarColumn(np.ma.masked_equal([1], 1)), "masked array"),
        (lambda: ScalarColumn([1, 2], [True]), "leading axes"),
        (lambda: ScalarColumn([1], [1]), "must be boolean"),
        (lambda: ListColumn([1], []), "1-D array"),
        (lambda: ListColumn([1], [0.0, 1.0]), "1-D array"),
        (lambda: ListColumn([1, 2], [1, 2]), "start at 0"),
        (lambda: ListColumn([1, 2], [0, 3, 2]), "never decrease"),
        (lambda: ListColumn([1, 2], [0, 1]), "end at"),
        (lambda: ListColumn(LISTS, [0, 3], [True] * 3), "innermost"),
        (lambda: LISTS.with_values([1]), "Expected 3 new values"),
    ],
)
def test_a_malformed_column_is_refused(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


@pytest.mark.parametrize(
    "rows", [3, -4, [3], [0.5], [True], [[0]], (0, 1), np.array([2**64 - 1], "uint64")]
)
def test_rows_that_do_not_exist_are_refused(rows):
    with pytest.raises(IndexError):
        LISTS[rows]


def test_repr_shows_the_first_rows():
    assert repr(LISTS) == "ListColumn(shape=(3, None), dtype=int64, [[5, 6], [], [7]])"
    assert repr(ScalarColumn(np.arange(10**4))).endswith("[0, 1, 2, 3, 4 ...])")


@pytest.mark.parametrize("column", [NESTED, ScalarColumn(["a", "b"])[1:]])
def test_a_column_can_be_pickled(column):
    assert_same(pickle.loads(pickle.dumps(column)), column)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("module", "function"),
    [("torch", "tensor"), ("tensorflow", "constant"), ("jax.numpy", "array")],
)
def test_a_column_holds_framework_arrays(module, function):
    tensor = getattr(pytest.importorskip(module), function)
    column = ListColumn(tensor([5, 6, 7]), tensor([0, 2, 2, 3]), tensor([True, False, True]))
    assert (column.shape, np.asarray(column.lengths).tolist()) == ((3, None), [2, 0, 1])
    taken = column[1:].take([1, 0, 1])
    assert type(taken.values) is type(taken.offsets) is type(column.values)
    assert with_nulls(taken.with_values(taken.values * 2).cpu()) == [[14], [], [14]]
    assert repr(column).endswith("[[5, 6], [], [7]])")


def test_offsets_have_64_bits_where_numpy_would_choose_32(monkeypatch):
    """NumPy 1 does on Windows, and kernels read offsets by address."""
    arange = np.arange
    monkeypatch.setattr(np, "arange", lambda *bounds, dtype=np.int32: arange(*bounds, dtype=dtype))
    pairs = pa.array([[[1], []], None, [[2, 3], [4]]], pa.list_(pa.list_(pa.int8()), 2))
    assert [offsets.dtype for offsets in all_offsets(from_arrow(pairs))] == [np.int64] * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda x: x.ravel(),
        lambda x: x.flatten(),
        lambda x: x.reshape(-1, 1),
        lambda x: x.reshape((1, -1)),
        lambda x: x.astype(object),
        lambda x: x.tolist(),
        lambda x: x == x.ravel()[1],
        lambda x: x != x.tolist()[0] if len(x.shape) == 1 else x != 3,
    ],
)
@pytest.mark.parametrize(
    "array", [np.array([3, 1]), np.array([[3.0, 1.0], [4.0, 3.0]]), np.array(["a", "b"], object)]
)
def test_code_for_merlins_arrays_works_on_a_loaders_column(use, array):
    features, _ = next(LoaderBase({"x": array}, 2))
    found, expected = use(features["x"]), use(array)
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)
