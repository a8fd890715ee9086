"""Filters that are written as expressions."""

import functools
import operator
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest

from merlin.loader import Dataset, LoaderBase, col, count, lit
from merlin.loader.dataset.dataset import contents_of
from merlin.loader.expressions import Evaluator
from merlin.loader.sources.views.subsets import Filtered
from tests.dataset.reading import ids, write
from tests.expressions import generated


def condition(pick, depth):
    """Mostly such as bounds can decide."""
    if depth:
        x, y = condition(pick, depth - 1), condition(pick, depth - 1)
        return pick([x & y, x | y, ~(x & y), ~(x | y), ~x])
    number, compare = col(pick(["i8", "u1", "f4"])), pick(generated.COMPARISONS)
    return pick(
        [
            compare(number, pick([0, 2, 1.5, -9])),
            compare(lit(1), number),
            compare(col("s"), "a"),
            number.is_in(pick([[1, 2], [], [np.nan, 0]])),
            number.is_null(),
            col("p") == 1,
            col("p"),
            generated.Writer(pick(range(1000))).condition(1),
        ]
    )


@pytest.mark.parametrize("seed", range(2))
def test_a_filter_keeps_the_rows_for_which_its_expression_is_true(seed, tmp_path):
    table = generated.table(seed, 60).sort_by("i8").append_column("id", pa.array(range(60)))
    rows, pick = (
        Dataset(write(tmp_path / "a.parquet", table, row_group_size=6)),
        random.Random(seed),
    )
    for _ in range(60):
        wanted = condition(pick.choice, pick.randrange(3))
        expected = np.flatnonzero(Evaluator(wanted.term, table.schema).mask(table)).tolist()
        found = rows.filter(wanted)
        assert found.num_rows == len(expected), wanted
        found.schema = found.schema.select_by_name("id")
        assert ids(found) == expected, wanted


@pytest.mark.parametrize(
    ("wanted", "kept", "read"),
    [
        (col("id") >= 25, 15, [2]),
        (~((col("id") < 10) | (col("id") >= 30)), 20, []),
        (col("x") > 30.0, 9, [3]),
        (col("id").is_in([3, 4]) | col("id").is_null(), 2, [0]),
        ((col("id") < 10) & (col("id") % 2 == 0), 5, [0]),
        ((col("id") < 30) & ((col("id") < 10) | (col("id") >= 20)), 20, []),
        (col("id").is_between(10, 30, "left"), 20, []),
        (col("late"), 15, [2]),
        (~col("late"), 25, [2]),
    ],
    ids=str,
)
def test_groups_are_skipped_by_their_statistics(wanted, kept, read, tmp_path, monkeypatch):
    columns = {"id": range(40), "x": np.arange(40.0), "late": np.arange(40) >= 25}
    path = write(tmp_path / "a.parquet", columns, row_group_size=10)
    counted, masks = [], Filtered._masks
    monkeypatch.setattr(Filtered, "_masks", lambda self, at: counted.append(at) or masks(self, at))
    assert (Dataset(path, filters=wanted).num_rows, counted) == (kept, read)


def test_a_run_of_conditions_may_be_longer_than_pythons_stack():
    wanted = functools.reduce(operator.or_, [col("id") == 3 * at for at in range(1100)])
    assert ids(Dataset({"id": range(4000)}).filter(wanted)) == list(range(0, 3300, 3))


def test_partitions_are_skipped_by_any_expression(tmp_path):
    for day in range(4):
        write(tmp_path / f"day={day}" / "a.parquet", {"id": [day, day + 10]})
    rows = Dataset(tmp_path, filters=(col("day") % 2 == 1) & (col("id") - col("day") > 0))
    assert (ids(pickle.loads(pickle.dumps(rows))), len(contents_of(rows).source.files())) == (
        [11, 13],
        2,
    )


def test_a_state_fits_either_spelling_and_no_other_filter():
    def loader(filters):
        return LoaderBase(Dataset({"a": range(9), "b": range(9)}, filters=filters), 2)

    state = loader([("a", ">=", 2), ("b", "in", [5, 3])]).state_dict()
    loader(col("b").is_in([3, 5]) & (col("a") >= 2)).load_state_dict(state)
    with pytest.raises(ValueError, match="other data"):
        loader(col("a") % 3 == 1).load_state_dict(loader(col("a") % 3 == 2).state_dict())


def test_where_takes_an_expression(tmp_path):
    log = Dataset({"user": [1] * 4, "id": range(4), "price": [9, 1, 8, 1]}, cache_dir=tmp_path)
    for least, expected in (10, [0, 2]), (17, [0]):  # Each is cached apart.
        rows = log.with_history("id", "user", "id", 5, where=col("price") * 2 > least)
        assert LoaderBase(rows, 4).peek()[0]["id_history"].to_list()[3] == expected


@pytest.mark.parametrize(
    ("wanted", "error", "message"),
    [
        (col("a") + 1, TypeError, "true or false for each row"),
        (col("a") & col("a"), TypeError, "true or false for each row"),
        (col("seen") > col("a"), TypeError, "list.contains"),
        (col("seen") == 1, TypeError, "list.contains"),
        (col("a") == "x", TypeError, "compares values of type int64"),
        (count() > 1, TypeError, "with_aggregates"),
        (lit(True), ValueError, "reads no column"),
        (col("b") * 2 > 1, ValueError, "no column 'b'"),
        ([col("a") > 1, col("a") < 5], TypeError, "filters is an expression"),
    ],
    ids=str,
)
def test_mistakes(wanted, error, message):
    with pytest.raises(error, match=message):
        Dataset({"a": [1], "seen": [[1]]}).filter(wanted)
