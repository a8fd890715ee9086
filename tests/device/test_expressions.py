"""Expressions give on a device what they give on the host."""

import datetime
import itertools

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Batch, Dataset, LoaderBase, col, ops
from merlin.loader.columns.backends import HOST, backend_of, backend_on
from merlin.loader.columns.leaves import leaf
from merlin.loader.expressions.terms import column_names
from merlin.loader.graph.binder import bind
from merlin.loader.program.runner import Runner
from tests.expressions import generated

OTHERS = [col("ints").list.diff(), col("floats") - col("floats").list.mean(), col("f4").log1p()]
X, Y = col("x"), col("y")


def comparer(device, table, first="*"):
    """A function that compares an expression's results, and says whether they were no error."""
    rows, backend = Dataset(table), backend_on(device)
    batch, _ = LoaderBase(rows, len(table)).peek()
    moved = Batch.unchecked({name: backend.move(each) for name, each in batch.items()}, len(table))

    def compare(expression, tolerance=1e-6):
        graph = first >> ops.Compute(z=expression)
        runner = Runner(bind(graph, rows.schema, no_names, no_names).program)
        expected, found = (outcome(runner, each) for each in (batch, moved))
        if isinstance(expected, str):
            assert found == expected
            return False
        assert backend_of(found) == backend or {"s", "t"} & set(column_names(expression.term))
        found, name = found.cpu(), str(expression)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
        np.testing.assert_equal(*map(HOST.valid_values, (found, expected)), name)
        values = leaf(found).values, leaf(expected).values
        if found.dtype.kind == "f":  # CuPy makes zeros of float32's smallest numbers.
            np.testing.assert_allclose(*values, tolerance, np.finfo(found.dtype).tiny, err_msg=name)
        else:
            np.testing.assert_equal(*values, name)
        return True

    return compare


def no_names(names):
    return []


def outcome(runner, batch):
    try:
        return runner.run(batch)["z"]
    except ValueError as error:
        return str(error)


def pairs(values):
    return pa.table({"x": np.repeat(values, len(values)), "y": np.tile(values, len(values))})


@pytest.mark.parametrize("first", [ops.AddTags("plain"), ops.Padding(3)], ids=["ragged", "padded"])
def test_random_expressions(device, first):
    compare = comparer(device, generated.table(1, 50), "*" >> first)
    expressions = [*OTHERS, *(generated.Writer(seed).expression(2) for seed in range(50))]
    assert sum(map(compare, expressions)) > 45


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u1", "u8"])
def test_integers_at_their_limits_give_the_same_values_and_errors(device, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = [each for each in (low, low + 1, -7, -1, 0, 1, 2, 7, high - 1, high) if each >= low]
    for function in generated.ARITHMETIC:
        fitting = [
            pair
            for pair in itertools.product(edges, edges)
            if not pair[1] or low <= function(*pair) <= high or function.__name__ == "truediv"
        ]
        x, y = np.array(fitting, dtype).T
        assert comparer(device, pa.table({"x": x, "y": y}))(function(X, Y), 0)
    compare = comparer(device, pairs(np.array(edges, dtype)))
    assert not any(map(compare, [X + Y, X - Y, X * Y, X.cast("int8") * 127]))
    assert compare(X // Y) == compare(X.abs()) == (low == 0)
    assert all(map(compare, [X < Y, X | Y, X.is_in([*range(9), high]), X.cast("float32")]))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_at_their_limits(device, dtype):
    edges = [np.nan, np.inf, np.finfo(dtype).max, 1e9, 7.5, 3, 1, 0.1, 1e-20, 0]
    compare = comparer(device, pairs(np.array([*edges, *np.negative(edges)], dtype)))
    exact = [function(X, Y) for function in generated.ARITHMETIC + generated.COMPARISONS]
    for expression in [*exact, X.sqrt(), X.floor(), X.abs(), X.clip(Y, 3), X.fill_nan(Y)]:
        assert compare(expression, 0)
    assert all(map(compare, [X.exp(), X.log1p()]))
    assert not compare(X.cast("int32"))


def test_times(device):
    hour, noon = datetime.timedelta(hours=1), datetime.datetime(2024, 3, 1, 12)
    compare = comparer(device, pairs(np.datetime64(noon) + np.arange(-4, 4) * 7**12))
    expressions = [X - Y, (X - Y) / hour, (X - Y).abs() > hour, X + hour, noon - X, Y + hour < X]
    assert all(map(compare, expressions))
