"""Expressions have Polars' values, nulls and types."""

import datetime
import operator

import numpy as np
import pyarrow as pa
import pytest

import merlin.loader as ours
from merlin.loader.expressions import Evaluator
from tests.expressions import generated

pl = pytest.importorskip("polars")


def evaluated(expression, table):
    return Evaluator(expression.term, table.schema).arrow(table)


def in_polars(expression, table):
    return pl.from_arrow(table).select(expression).to_arrow().column(0).combine_chunks()


def assert_same(found, expected):
    assert found.type == expected.type
    if pa.types.is_large_list(found.type):
        assert found.value_lengths().equals(expected.value_lengths())
        found, expected = found.flatten(), expected.flatten()
    if not pa.types.is_floating(found.type):
        assert found.to_pylist() == expected.to_pylist()
        return
    assert found.is_null().equals(expected.is_null())
    np.testing.assert_allclose(found.drop_null(), expected.drop_null(), 1e-6, 1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_random_expressions(seed):
    table, overflows = generated.table(seed), 0
    for number in range(seed * 100, seed * 100 + 100):
        expression = generated.Writer(number).expression()
        try:
            found = evaluated(expression, table)
        except ValueError as error:  # Polars would wrap it.
            overflows += 1
            if "overflows" not in str(error):
                raise
            continue
        try:
            assert_same(found, in_polars(generated.Writer(number, pl).expression(), table))
        except AssertionError as error:
            error.add_note(f"In {expression}, number {number}.")
            raise
    assert overflows < 10


@pytest.mark.parametrize("function", [*generated.ARITHMETIC, operator.or_])
def test_every_pair_of_types_meets_in_polars_type(function):
    names = [*generated.NUMBERS, "u8"]
    names = [name for name in names if function is not operator.or_ or name[0] != "f"]
    table = pa.table({name: np.array([100], name) for name in names})
    frame = pl.from_arrow(table)
    constants = [1, -1, 300, -300, 70_000, 2**40] + [1.5] * (function is not operator.or_)
    for name in names:
        others = [*names, *constants]
        theirs = frame.select(
            function(pl.col(name), pl.col(other) if other in names else other).alias(repr(other))
            for other in others
        )
        for other, kind in zip(others, theirs.dtypes, strict=True):
            expression = function(ours.col(name), ours.col(other) if other in names else other)
            found = pl.from_arrow(pa.array([], Evaluator(expression.term, table.schema).type))
            assert found.dtype == (pl.Int64 if kind == pl.Int128 else kind), expression


@pytest.mark.parametrize("name", ["log1p", "exp", "sqrt", "floor", "abs"])
def test_functions_of_one_number(name):
    table = generated.table(1)
    for column in generated.NUMBERS:
        found, expected = (getattr(library.col(column), name)() for library in (ours, pl))
        assert_same(evaluated(found, table), in_polars(expected, table))


@pytest.mark.parametrize("name", ["Float32", "Float64", "Int8", "Int64", "Boolean", "String"])
def test_a_cast_to_a_type_of_polars(name):
    table = generated.table(1)
    found, expected = (library.col("i4").cast(getattr(pl, name)) for library in (ours, pl))
    assert_same(evaluated(found, table), in_polars(expected, table))


def test_another_type_of_polars_is_refused():
    for kind in pl.Date, pl.Datetime("ms"), pl.List(pl.Int8):
        with pytest.raises(TypeError, match="NumPy has no type"):
            ours.col("a").cast(kind)


@pytest.mark.parametrize("closed", ["both", "left", "right", "none"])
def test_is_between(closed):
    table = generated.table(1)
    found, expected = (library.col("i4").is_between("i8", 2, closed) for library in (ours, pl))
    assert_same(evaluated(found, table), in_polars(expected, table))


HOUR, NOON = datetime.timedelta(hours=1), datetime.datetime(2024, 3, 1, 12)


@pytest.mark.parametrize(
    "write",
    [
        lambda col: col("a") - col("b"),
        lambda col: (col("a") - col("b")) / HOUR,
        lambda col: (col("a") - col("b")).abs() > HOUR,
        lambda col: (col("a") - col("b")).clip(-HOUR, HOUR) * 2,
        lambda col: col("a") - col("day"),
        lambda col: col("day") - col("day").fill_null(NOON.date()),
        lambda col: col("day") + 24 * HOUR,
        lambda col: col("a") + HOUR,
        lambda col: NOON - col("a"),
        lambda col: col("a") < col("b"),
        lambda col: col("day") >= NOON,
        lambda col: col("a").fill_null(col("b")),
        lambda col: col("zoned") - NOON.replace(tzinfo=datetime.UTC),
        lambda col: col("zoned") - HOUR,
        lambda col: col("a").cast(pl.Int64 if col is pl.col else "int64"),
        lambda col: col("history").list.diff(),
    ],
)
def test_times(write):
    rng = np.random.default_rng(0)
    times = np.datetime64(NOON) + rng.integers(-(10**11), 10**11, (3, 50)).astype("m8[us]")
    a, b, c = (pa.array(each, mask=rng.random(50) < 0.2) for each in times)
    columns = {
        "a": a,
        "b": b,
        "day": c.cast(pa.date32()),
        "zoned": c.cast(pa.timestamp("us", "UTC")),
    }
    history = pa.LargeListArray.from_arrays(np.sort(rng.integers(50, size=51)), b)
    table = pa.table(columns | {"history": history})
    assert_same(evaluated(write(ours.col), table), in_polars(write(pl.col), table))
