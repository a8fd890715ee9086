"""Where expressions are more exact than Polars, and what they refuse."""

import itertools
import operator
import pickle
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import col, lit, when
from merlin.loader.expressions import Evaluator
from tests.expressions.generated import COMPARISONS

NOON = datetime(2024, 3, 1, 12)


def evaluate(expression, **columns):
    table = pa.table(columns)
    evaluator = pickle.loads(pickle.dumps(Evaluator(expression.term, table.schema)))
    found = evaluator.arrow(table)
    assert found.type == evaluator.type
    assert evaluator.arrow(table.slice(0, 0)).type == evaluator.type
    return found.to_pylist()


def test_overflow_is_an_error_only_where_its_case_is_taken():
    columns = {"a": np.array([5, 1], "u1"), "b": np.array([2, 3], "u1"), "x": [1.0, np.nan]}
    with pytest.raises(ValueError, match=r"col\('a'\) - col\('b'\) overflows uint8 for 1 and 3"):
        evaluate(col("a") - col("b"), **columns)
    distance = when(col("a") >= col("b")).then(col("a") - col("b")).otherwise(col("b") - col("a"))
    assert evaluate(distance, **columns) == [3, 2]
    whole = when(col("a") > 0).then(when(~col("x").is_nan()).then(col("x").cast("int8")))
    assert evaluate(whole, **columns) == [1, None]


@pytest.mark.parametrize(
    ("kind", "most"), [("i4", 2**31 - 1), ("i8", 2**63 - 1), ("u8", 2**64 - 1)]
)
def test_a_lists_sum_never_wraps(kind, most):
    lists = pa.list_(pa.from_numpy_dtype(kind))
    assert evaluate(col("a").list.sum(), a=pa.array([[most - 1, 1], []], lists)) == [most, 0]
    with pytest.raises(ValueError, match=r"overflows|cannot hold"):
        evaluate(col("a").list.sum(), a=pa.array([[most, 1]], lists))


@pytest.mark.parametrize("compare", COMPARISONS)
def test_integers_are_compared_exactly(compare):
    signed, unsigned = [-1, 0, 2**53 + 1, 2**63 - 1], [0, 2**53, 2**63, 2**64 - 1]
    a, b = zip(*itertools.product(signed, unsigned), strict=True)
    columns = {"a": pa.array(a, pa.int64()), "b": pa.array(b, pa.uint64())}
    assert evaluate(compare(col("a"), col("b")), **columns) == list(map(compare, a, b))
    for name, values in ("a", a), ("b", b):
        for number in -0.5, 2.0**53, 2**63, -(2**70), np.inf, np.nan, True:
            expected = [compare(number, value) for value in values]
            assert evaluate(compare(lit(number), col(name)), **columns) == expected


def test_members_that_the_type_cannot_hold_match_nothing():
    members = [1, 2.0, 2.5, -1, 2**70, np.nan]
    assert evaluate(col("a").is_in(members), a=np.array([1, 2, 255], "u1")) == [True, True, False]
    floats = pa.array([0.1, -0.0, np.nan, 3, None], pa.float32())
    assert evaluate(col("a").is_in([0.1, 0, np.nan]), a=floats) == [True, True, True, False, None]


def test_times_meet_in_the_finer_unit():
    seconds = pa.array([NOON], pa.timestamp("s"))
    finer = pa.array([NOON + timedelta(milliseconds=1500)], pa.timestamp("ms"))
    assert evaluate(col("b") - col("a"), a=seconds, b=finer) == [timedelta(seconds=1.5)]
    assert evaluate(col("a") + timedelta(seconds=1.5), a=seconds) == finer.to_pylist()
    assert evaluate(col("a") < NOON + timedelta(microseconds=1), a=seconds) == [True]
    assert evaluate(col("d") + timedelta(hours=12), d=[NOON.date()]) == [NOON]
    assert evaluate((col("a") - col("d")) // timedelta(hours=5), a=seconds, d=[NOON.date()]) == [2]
    assert evaluate(col("t") - time(1), t=[time(3)]) == [timedelta(hours=2)]
    far = pa.array([datetime(9999, 1, 1)], pa.timestamp("s"))
    with pytest.raises(ValueError, match=r"overflows.*one unit"):
        evaluate(col("a") - col("b"), a=far, b=pa.array([0], pa.timestamp("ns")))


def test_a_constant_without_a_zone_has_that_of_the_column():
    tokyo = pa.array([NOON.replace(tzinfo=UTC)], pa.timestamp("s", "Asia/Tokyo"))
    for constant in datetime(2024, 3, 1, 21), "2024-03-01T21:00", NOON.replace(tzinfo=UTC):
        assert evaluate(col("a") == constant, a=tokyo) == [True]
    assert evaluate(col("a") - date(2024, 3, 1), a=tokyo) == [timedelta(hours=21)]


@pytest.mark.parametrize(
    ("expression", "values", "expected"),
    [
        (col("a") * 2, [Decimal("1.25"), None], [2.5, None]),
        (col("a") == "x", pa.array(["x", "y"]).dictionary_encode(), [True, False]),
        (col("a").fill_null(b"?"), [b"\xff", None], [b"\xff", b"?"]),
        (col("a").cast(int) + 1, ["7", None], [8, None]),
        (col("a").cast(str), [7, None], ["7", None]),
        (col("a") + 1, pa.nulls(2), [None, None]),
        (col("a") | True, pa.nulls(1), [True]),
        (col("a") + None, [1], [None]),
        (col("a") + col("a"), [True, False], [2, 0]),
        (col("a") * (lit(2**31 - 1) + 1), [2], [2**32]),
        (lit("x"), [1, 2], ["x", "x"]),
        (lit(4).sqrt(), [1], [2.0]),
        (col("a").clip(-1, 300), np.array([7], "u1"), [7]),
        (
            col("a") / col("a").list.sum(),
            pa.array([[1, 3]], pa.list_(pa.int8(), 2)),
            [[0.25, 0.75]],
        ),
        (col("a").list.len(), [[[1], [], [2]], None], [3, 0]),
        (col("a").list.contains("x"), [["x", None], ["y"], []], [True, False, False]),
        (col("a").list.diff().list.mean(), [[NOON, NOON + timedelta(1)]], [timedelta(1)]),
        (sum(col("a") * weight for weight in range(100)), [1], [4950]),
    ],
    ids=lambda each: repr(each)[:30],
)
def test_other_types(expression, values, expected):
    assert evaluate(expression, a=values) == expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        (col("s") + 1, "for text and int32"),
        (col("s") == 0, "for text and int32"),
        (col("n") == "", "for int64 and text"),
        (col("n").is_in([1, "a"]), "for int64 and text"),
        (col("s").is_in(["a", 1]), "for text and int32"),
        (col("s").abs(), "takes numbers"),
        (operator.and_(col("n") > 1, col("n")), "comparisons in brackets"),
        (when("n").then(1), "takes booleans"),
        (-col("u"), "signed type"),
        (col("n").clip(0.5), "whole bounds"),
        (col("n").cast("datetime64[s]"), "type of numbers"),
        (col("t") + 3600, "as a datetime or a timedelta"),
        (col("t") - col("t") > 3600, "as a datetime or a timedelta"),
        (col("t") + col("t"), "for times and times"),
        (col("t") < col("z"), "both have a zone"),
        (col("t") - col("z"), "both have a zone"),
        (col("t").log1p(), "Subtract another time"),
        (col("n").list.len(), "needs a list"),
        (col("l").list.contains(col("l")), "one value in each row"),
        (col("l") + col("ll"), "do not match"),
        (col("ll").list.sum(), "lists of single values"),
        (col("n").sum(), "sums up many rows"),
    ],
    ids=str,
)
def test_types_are_checked_before_any_row_is_read(expression, message):
    lists = pa.list_(pa.int64())
    kinds = {"s": pa.string(), "n": pa.int64(), "u": pa.uint8(), "l": lists, "ll": pa.list_(lists)}
    schema = pa.schema(kinds | {"t": pa.timestamp("s"), "z": pa.timestamp("s", "UTC")})
    with pytest.raises(TypeError, match=message):
        Evaluator(expression.term, schema)
