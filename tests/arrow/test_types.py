import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSchema, Dataset, Schema
from merlin.loader.dataset.dataset import contents_of
from tests.dataset.reading import notes, read, write

LISTS = pa.list_(pa.int32())
POINT = pa.struct([("a", pa.int8()), ("b", pa.string())])
CASES = {
    "int64 with a null": (pa.array([2**60 + 1, None, 3]), "int64", [2**60 + 1, None, 3]),
    "uint64": (pa.array([2**64 - 1, 0], pa.uint64()), "uint64", [2**64 - 1, 0]),
    "bool": (pa.array([True, None, False] * 5), "bool", [True, None, False] * 5),
    "float64": (pa.array([0.1, None]), "float64", [0.1, None]),
    "float16": (pa.array(np.array([0.5], "f2")), "float16", [0.5]),
    "string": (pa.array(["é\0", None, ""]), "object", ["é\0", None, ""]),
    "fixed binary": (pa.array([b"\xff\0", None], pa.binary(2)), "object", [b"\xff\0", None]),
    "dictionary": (pa.array(["x", None, "x"]).dictionary_encode(), "object", ["x", None, "x"]),
    "timestamp": (pa.array([1500, None], pa.timestamp("ms", "UTC")), "int64", [1500, None]),
    "date": (pa.array([dt.date(1970, 1, 3)]), "int32", [2]),
    "duration": (pa.array([7], pa.duration("us")), "int64", [7]),
    "decimal": (pa.array([Decimal("1234567.89"), None]), "float64", [1234567.89, None]),
    "whole decimal": (pa.array([Decimal(2**60 + 1)]), "int64", [2**60 + 1]),
    "all null": (pa.nulls(2), "int64", [None, None]),
    "null lists": (pa.array([[1, None], None, [], [2]], LISTS), "int32", [[1, None], [], [], [2]]),
    "sliced lists": (pa.array([[1], [2, 3], [4]], LISTS)[1:], "int32", [[2, 3], [4]]),
    "only empty lists": (pa.array([[], []], pa.list_(pa.float32())), "float32", [[], []]),
    "nested lists": (pa.array([[["a"], []], None]), "object", [[["a"], []], []]),
    "dense": (pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2))[1:], "int8", [[3, 4]]),
    "lists of dense": (
        pa.array([[[1, 2]], []], pa.list_(pa.list_(pa.int8(), 2))),
        "int8",
        [[[1, 2]], []],
    ),
    "lists of decimals": (pa.array([[Decimal("0.10")], []]), "float64", [[0.1], []]),
}


@pytest.fixture(params=["memory", "parquet"])
def make(request, tmp_path):
    def make(columns, /, **options):
        if request.param == "memory":
            return Dataset(pa.table(columns), **options)
        return Dataset(write(tmp_path / "data.parquet", columns, row_group_size=4), **options)

    return make


@pytest.mark.parametrize("case", CASES)
def test_types_and_values_are_kept(make, case):
    array, dtype, expected = CASES[case]
    dataset = make({"x": array})
    assert dataset.schema["x"].dtype == dtype
    assert read(dataset) == {"x": expected}


def test_structs_and_maps_are_flattened(make):
    point = {"a": 1, "b": "p"}
    columns = {
        "one": pa.array([point, point, None], POINT)[1:],
        "many": pa.array([[], [point, None], None], pa.list_(POINT))[1:],
        "map": pa.array([[], [("k", point)], None], pa.map_(pa.string(), POINT))[1:],
    }
    expected = {
        "one.a": [1, None],
        "one.b": ["p", None],
        "many.a": [[1, None], []],
        "many.b": [["p", None], []],
        "map.key": [["k"], []],
        "map.value.a": [[1], []],
        "map.value.b": [["p"], []],
    }
    assert read(make(columns)) == expected
    for name in expected:
        assert read(make(columns, columns=name)) == {name: expected[name]}
    assert make(columns, columns=["many"]).schema.column_names == ["many.a", "many.b"]


def test_arrows_other_layouts_give_their_values():
    tensors = np.arange(12).reshape(2, 2, 3).transpose(0, 2, 1)
    columns = {
        "view": pa.array([[1, 2], None], pa.list_view(pa.int8())),
        "runs": pa.RunEndEncodedArray.from_arrays([1, 3], ["a", "b"])[1:],
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
        "dense structs": pa.array([[{"a": 1}], None], pa.list_(pa.struct({"a": pa.int8()}), 1)),
        "dictionaries": pa.chunked_array([pa.array([word]).dictionary_encode() for word in "pq"]),
    }
    assert read(Dataset(pa.table(columns))) == {
        "view": [[1, 2], []],
        "runs": ["b", "b"],
        "tensor": tensors.tolist(),
        "dense structs.a": [[1], [None]],
        "dictionaries": ["p", "q"],
    }


def test_values_under_a_null_list_are_skipped():
    lists = pa.ListArray.from_arrays([0, 2, 3], [1, 2, 3], mask=pa.array([True, False]))
    assert read(Dataset({"x": lists})) == {"x": [[], [3]]}


def test_a_column_that_no_batch_can_hold_can_be_left_out():
    odd = pa.array([(1, 2, 3)], pa.month_day_nano_interval())
    table = pa.table([[1], odd, [2], [3]], ["id", "odd", "twice", "twice"])
    with pytest.raises(ValueError, match=r"'odd' cannot be read.*columns="):
        Dataset(table)
    with pytest.raises(ValueError, match="two columns have this name"):
        Dataset(table, columns=["twice"])
    assert read(Dataset(table, columns=["id"])) == {"id": [1]}


def test_nesting_and_width_have_limits():
    kind = pa.int8()
    for _ in range(32):
        kind = pa.list_(kind)
    assert len(Dataset({"x": pa.array([[]], kind)}).schema["x"].shape) == 33
    with pytest.raises(ValueError, match="'x' is nested more than 32"):
        Dataset({"x": pa.array([[]], pa.list_(kind))})
    with pytest.raises(ValueError, match="more than 20,000 columns"):
        Dataset(pa.table([pa.nulls(0)] * 20_001, list(map(str, range(20_001)))))


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([1, None], "int8", [1, None]),
        ([[2.0], []], "int32", [[2], []]),
        ([0, 1], bool, [False, True]),
        ([0.1, np.inf], "float32", [float(np.float32(0.1)), np.inf]),
        ([12], str, ["12"]),
        ([b"a"], str, ["a"]),
        ([1.0, None], "Int64", [1, None]),
        ([1.0], pa.int8(), [1]),
        (["12"], "int64", [12]),
        ([Decimal(10**30)], str, [str(10**30)]),
        (pa.array([2], pa.timestamp("ms")), "datetime64[us]", [2000]),
    ],
)
def test_dtypes_cast(make, values, dtype, expected):
    assert read(make({"x": values}, dtypes={"x": dtype})) == {"x": expected}


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([300], "int8"),
        ([-1], "uint64"),
        (pa.array([2**63], pa.uint64()), "int64"),
        ([2**60 + 1], "float64"),
        ([2**63 - 1], "float64"),
        ([2.5], "int64"),
        ([np.nan], "int64"),
        ([1e300], "float32"),
        ([2], bool),
        ([b"\xff"], str),
        ([dt.datetime(2020, 1, 1, 5)], "datetime64[D]"),
        (["a"], "int64"),
        ([Decimal(10**30)], "int64"),
        (pa.array([1500], pa.timestamp("ms")), "datetime64[s]"),
    ],
)
def test_a_cast_that_would_change_a_value_is_an_error(make, values, dtype):
    with pytest.raises(ValueError, match="cannot be read as") as error:
        read(make({"x": values}, dtypes={"x": dtype}))
    assert "column 'x'" in notes(error)


@pytest.mark.parametrize("shape", [(None, 2, 1), (None, None, 1), (None, None, None)])
@pytest.mark.parametrize("stored", [None, pa.list_(pa.list_(pa.string(), 1), 2)])
def test_lists_take_their_declared_shape(make, shape, stored):
    rows = [[["a"], [None]], [["c"], ["d"]]]
    dataset = make({"x": pa.array(rows, stored)}, schema=Schema([ColumnSchema("x", shape=shape)]))
    assert dataset.schema["x"].shape == shape
    assert read(dataset) == {"x": rows}


def test_a_row_that_contradicts_the_shape_is_named(tmp_path):
    rows = [[1, 2], [3, 4], [5, 6], [7], [8, 9, 10]]  # The last group has six values in all.
    dataset = Dataset(write(tmp_path / "a.parquet", {"x": rows[:1] + rows}, row_group_size=3))
    dataset.schema["x"] = dataset.schema["x"].with_shape((None, 2))
    with pytest.raises(ValueError, match="Row 1 has a list of 1 values") as error:
        read(dataset)
    assert "column 'x'" in notes(error)
    assert f"row group 1 of {tmp_path / 'a.parquet'}" in notes(error)


def test_a_shape_with_other_axes_is_refused():
    with pytest.raises(ValueError, match="as many axes"):
        Dataset({"x": [1]}, schema=Schema([ColumnSchema("x", shape=(None, 2))]))


NULLS = {"i": [1, None], "f": [0.5, None], "s": ["a", None], "l": [[None], [2]]}


def second_row(dataset):
    batch = contents_of(dataset).reader(dataset.schema).read(0)
    return [batch["i"][1], batch["f"][1], batch["s"][1], batch["l"][0][0]]


def test_nulls_hold_blanks_by_default():
    np.testing.assert_equal(second_row(Dataset(NULLS)), [0, np.nan, "", 0])


def test_fill_null_chooses_what_nulls_hold(recwarn):
    fill = {"i": -1, "f": 9, "s": "?", "l": 7}
    assert second_row(Dataset(NULLS, fill_null=fill)) == [-1, 9, "?", 7]
    assert not recwarn
    assert second_row(Dataset(NULLS, fill_null=-1)) == [-1, -1, "", -1]


def test_a_fill_that_does_not_fit_is_an_error_only_where_it_is_needed():
    assert read(Dataset({"x": [True]}, fill_null=-1)) == {"x": [True]}
    with pytest.raises(ValueError, match="fill_null cannot be -1"):
        read(Dataset({"x": [True, None]}, fill_null=-1))
    with pytest.raises(ValueError, match=r"fill_null cannot be 0\.5"):
        read(Dataset({"x": [1]}, fill_null={"x": 0.5}))
