"""`Dataset`, serving and `Cast` share one conversion, and differ only where the docs say."""

import datetime as dt
import math
import random

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import ColumnSchema, ColumnSelector, Dataset, Schema
from merlin.loader.arrow.cast import cast
from merlin.loader.ops import Cast
from tests.graph.running import apply, assert_same, load, with_nulls

NUMBERS = ["bool", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
POWERS = (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
EDGES = sorted({sign * 2**n + step for n in POWERS for sign in (1, -1) for step in (-1, 0, 1)})
FLOATS = [0.1, -2.5, 1e39, math.inf, -math.inf, math.nan]
TEXTS = ["", "a", "true", "007", " 7", "7.0", "1e3", "nan", *map(str, EDGES + FLOATS)]


def samples(dtype):
    """Arrays of one value each, around the limits of every type."""
    if dtype == "str":
        return [np.array([text], object) for text in TEXTS]
    if dtype == "bool":
        return [np.array([False]), np.array([True])]
    if dtype[0] == "f":
        with np.errstate(over="ignore"):
            return list(np.array([*map(float, EDGES), *FLOATS]).astype(dtype)[:, None])
    limits = np.iinfo(dtype)
    return [np.array([edge], dtype) for edge in EDGES if limits.min <= edge <= limits.max]


def loaded(array, dtype):
    return load(Dataset({"x": array}, dtypes={"x": dtype}), None)["x"]


def served(values, dtype, shape=None):
    schema = Schema([ColumnSchema("x", dtype=dtype, shape=shape)])
    return ColumnSelector("x").transform({"x": values}, schema)["x"]


def or_none(function, *arguments):
    try:
        return function(*arguments)
    except ValueError:
        return None


@pytest.mark.parametrize("source", [*NUMBERS, "str"])
def test_serving_and_dataset_convert_alike(source):
    rng = random.Random(source)
    for dtype in [*NUMBERS, "str"]:
        for values in rng.choices(samples(source), k=6):
            array = pa.concat_arrays([pa.array(values), pa.nulls(1, pa.array(values).type)])
            shape = rng.choice([(None,), (None, None)])
            if len(shape) == 2:
                array = pa.ListArray.from_arrays([0, 0, 2], array)
            trained, result = or_none(loaded, array, dtype), or_none(served, array, dtype, shape)
            exact = {"f4": 2**24, "f8": 2**53}.get(source)
            if exact and dtype[0] in "iu" and abs(values[0]) >= exact:
                assert result is None  # The sender may have rounded an id.
            elif trained is not None:
                assert_same(result, trained)
            elif result is not None:
                assert (source[0] in "iu", dtype[0]) == (True, "f"), (values, dtype)


@pytest.mark.parametrize("source", NUMBERS)
def test_the_exact_policy_keeps_a_number_or_refuses_it(source):
    for dtype in NUMBERS:
        for values in samples(source):
            with np.errstate(all="ignore"):
                given, held = values.item(), values.astype(dtype).item()
            is_kept = given == held  # Python compares integers with floats exactly.
            if source[0] == dtype[0] == "f":
                is_kept = math.isinf(given) == math.isinf(held)
            result = or_none(cast, pa.array(values), pa.from_numpy_dtype(dtype))
            kept = None if result is None else np.asarray(result).item()
            np.testing.assert_equal(kept, held if is_kept else None, f"{given} as {dtype}")


@pytest.mark.parametrize(
    ("value", "dtype", "expected"),
    [
        ("7", "int64", [7, 7, 7]),
        (7, str, ["7", "7", "7"]),
        (16777217, "float32", [None, 2**24, 2**24]),
        (2.5, "int64", [None, None, 2]),
        (2, bool, [None, None, True]),
        (np.float16(0.1), str, ["0.0999755859375", "0.0999755859375", "0.099975586"]),
        (300, "int8", [None] * 3),
        ("1e39", "float32", [None] * 3),
    ],
)
def test_the_three_differ_as_documented(value, dtype, expected):
    results = [or_none(convert, [value], dtype) for convert in (loaded, served)]
    results.append(or_none(apply, Cast(dtype), [value]))
    assert [None if each is None else with_nulls(each)[0] for each in results] == expected


@pytest.mark.parametrize(
    "times",
    [
        [dt.date(2024, 1, 31)],
        [[dt.datetime(2024, 1, 31, 5)]],
        np.array([["2024-01-31"]], "M8[s]"),
        pa.chunked_array([[dt.date(2024, 1, 31)]]),
    ],
)
def test_a_time_is_not_served_as_the_digits_of_its_integer(times):
    with pytest.raises(ValueError, match=r"'x'.*held text in training, but got times"):
        served(times, str, (None, None) if np.ndim(times) == 2 else None)


@pytest.mark.parametrize(("name", "dtype"), [("Int8", "i1"), (pa.int8(), "i1"), ("string", object)])
def test_a_type_has_the_same_names_everywhere(name, dtype):
    assert ColumnSchema("x", dtype=name).dtype == dtype
    assert loaded([1], name).dtype == apply(Cast(name), [1]).dtype == dtype
