import numpy as np
import pytest

from merlin.loader import ScalarColumn
from merlin.loader.ops import Cast
from tests.graph.running import apply, load, with_nulls

INTEGERS = ["int8", "uint8", "int32", "uint32", "int64", "uint64"]


@pytest.mark.parametrize("source", INTEGERS)
@pytest.mark.parametrize("target", INTEGERS)
def test_an_integer_is_kept_exactly_or_refused(source, target):
    given, wanted = np.iinfo(source), np.iinfo(target)
    edges = {given.min, given.max, wanted.min - 1, wanted.min, wanted.max, wanted.max + 1}
    for value in (edge for edge in edges if given.min <= edge <= given.max):
        values = np.array([value], source)
        if wanted.min <= value <= wanted.max:
            assert apply(Cast(target), values).to_list() == [value]
        else:
            with pytest.raises(ValueError, match=f"'x' has the value {value}, which {target}"):
                apply(Cast(target), values)


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.nan, "int32"),
        (np.inf, "int64"),
        (2.0**63, "int64"),
        (-1.0, "uint8"),
        (np.nan, bool),
        (1e39, "float32"),
        (70_000, "float16"),
        ("abc", "int64"),
        ("300", "int8"),
        ("1e39", "float32"),
    ],
)
def test_a_value_out_of_range_is_an_error(value, dtype):
    with pytest.raises(ValueError, match="Column 'x' has"):
        apply(Cast(dtype), np.array([value]))


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([1.9, -1.9, -(2.0**63)], "int64", [1, -1, -(2**63)]),
        ([0, 2, -1], bool, [False, True, True]),
        ([True, False], "float32", [1, 0]),
        ([np.inf, 0.5], "float16", [np.inf, 0.5]),
        ([12, None], str, ["12", None]),
        ([["12", None], []], "uint8", [[12, None], []]),
        (["a", None], str, ["a", None]),
    ],
)
def test_values_are_converted(values, dtype, expected):
    assert with_nulls(load({"x": values}, ["x"] >> Cast(dtype))["x"]) == expected


def test_what_is_not_valid_cannot_fail():
    result = apply(Cast("uint8"), ScalarColumn([1.0, np.nan, -1.0, 7.0], [True] + [False] * 3))
    assert result.to_list() == [1, 0, 0, 7]
    assert with_nulls(result) == [1, None, None, None]


@pytest.mark.parametrize("dtype", [None, "flaot", "complex64", "datetime64[s]", 3])
def test_an_unusable_type_is_refused(dtype):
    with pytest.raises(TypeError, match="dtype must be"):
        Cast(dtype)
