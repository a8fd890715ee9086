import pickle

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSchema, Dataset


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ({}, (None,)),
        ({"shape": (32, 8)}, (None, 8)),
        ({"shape": [None, None, np.int32(4)]}, (None, None, 4)),
        ({"dims": ((0, None), (3, 3))}, (None, 3)),
        ({"dims": (None, (1, 5))}, (None, None)),
        ({"is_list": False, "is_ragged": False}, (None,)),
        ({"is_list": True}, (None, None)),
        ({"is_list": True, "is_ragged": True}, (None, None)),
        ({"is_list": True, "is_ragged": False}, (None, None)),
        ({"is_ragged": False, "properties": {"value_count": {"max": 4}}}, (None, 4)),
        ({"properties": {"value_count": {"max": 4}}}, (None, None)),
        ({"properties": {"value_count": {"min": 4, "max": 4}}}, (None, 4)),
    ],
)
def test_every_way_to_state_a_shape(arguments, shape):
    column = ColumnSchema("a", **arguments)
    assert column.shape == shape
    assert column.is_list == (len(shape) > 1)
    assert column.is_ragged == (None in shape[1:])


@pytest.mark.parametrize(
    "arguments",
    [
        {"shape": ()},
        {"shape": 8},
        {"shape": True},
        {"shape": (None, -1)},
        {"shape": (None, 2.5)},
        {"shape": (None, (5, 2))},
        {"is_list": False, "is_ragged": True},
        {"is_list": False, "shape": (None, 3)},
        {"is_ragged": True, "dims": (None, 3)},
    ],
)
def test_a_bad_or_contradictory_shape_names_the_column(arguments):
    with pytest.raises(ValueError, match="Column 'genres'"):
        ColumnSchema("genres", **arguments)


@pytest.mark.parametrize("dtype", [str, "str", "string", bytes, object, "U5"])
def test_every_kind_of_string_is_object(dtype):
    assert ColumnSchema("a", dtype=dtype).dtype == np.dtype(object)


@pytest.mark.parametrize("dtype", [list, dict, ColumnSchema])
def test_another_class_is_not_taken_for_strings(dtype):
    with pytest.raises(TypeError, match="NumPy has no type"):
        ColumnSchema("a", dtype=dtype)


def test_the_dtype_can_be_left_to_the_data_again():
    assert ColumnSchema("a", dtype="int8").with_dtype(None).dtype is None


def test_each_change_makes_a_copy_and_keeps_the_rest():
    column = ColumnSchema("a", ["x"], {"p": 1}, "int32", (None, 2))
    changed = (
        column.with_name("b")
        .with_tags("y")
        .with_properties({"q": 2})
        .with_dtype(np.float32)
        .with_shape((None, None))
    )
    assert changed == ColumnSchema("b", ["x", "y"], {"p": 1, "q": 2}, "float32", (None, None))
    assert column == ColumnSchema("a", ["x"], {"p": 1}, "int32", (None, 2))
    with pytest.raises(AttributeError):
        column.name = "b"


def test_value_count_follows_the_shape():
    column = ColumnSchema("a", dims=(None, (1, 5)))
    assert column.value_count[:2] == (1, 5)
    assert column.with_shape((None, None, 8)).value_count[:2] == (1, 5)
    assert column.with_shape((None, 3)).value_count[:2] == (3, 3)
    assert column.with_shape((None, 3)).with_shape((None, None)).value_count is None
    assert column.with_shape((None,)).value_count is None


def test_merlins_ways_to_change_the_shape():
    column = ColumnSchema("a")
    assert column.with_properties({"value_count": {"min": 2, "max": 2}}).shape == (None, 2)
    assert column.with_properties({"value_count": {"min": 1, "max": 2}}).shape == (None, None)
    assert column.with_dtype("int8", is_list=True, is_ragged=True).shape == (None, None)
    assert ColumnSchema("a", is_list=True).with_dtype("int8", is_list=False).shape == (None,)


@pytest.mark.parametrize(
    ("dtype", "top", "floats"),
    [
        ("int32", 9, False),
        ("uint8", 9, False),
        (None, 9, False),
        ("f4", 9, True),
        (None, 0.5, True),
    ],
)
def test_a_domain_is_of_integers_or_of_floats(dtype, top, floats):
    column = ColumnSchema("a", properties={"domain": {"min": 0, "max": top}}, dtype=dtype)
    expected = [(0, top, None), None]
    assert [column.int_domain, column.float_domain] == expected[:: -1 if floats else 1]


def test_equal_columns_hash_alike_and_survive_pickling():
    column = ColumnSchema("a", ["target"], {"p": [1]}, "int32")
    assert len({column, pickle.loads(pickle.dumps(column)), column.with_name("b")}) == 2


def test_a_name_is_a_string():
    with pytest.raises(TypeError, match="must be a string"):
        ColumnSchema(0)


@pytest.mark.parametrize(
    "kind",
    [
        pa.list_(pa.int32()),
        pa.decimal128(9, 2),
        pa.dictionary(pa.int8(), pa.utf8()),
        pa.time32("s"),
    ],
    ids=str,
)
def test_an_arrow_type_that_numpy_lacks_is_not_taken_for_strings(kind):
    with pytest.raises(TypeError, match="NumPy has no type"):
        ColumnSchema("a", dtype=kind)
    with pytest.raises(TypeError, match=r"dtypes\['a'\] must be a NumPy type"):
        Dataset({"a": [1, 2]}, dtypes={"a": kind})


def test_arrows_date32_counts_days():
    assert ColumnSchema("a", dtype=pa.date32()).dtype == np.dtype("datetime64[D]")


def test_reading_facts_leaves_no_trace_in_copies_or_pickles():
    column = ColumnSchema("a").with_facts(fill=1)
    before = pickle.dumps(column)
    assert column.facts.fill == 1
    assert pickle.dumps(column) == before
    assert column.with_facts(fill=2).facts.fill == 2
    assert column.with_tags("new").properties is not column.properties
