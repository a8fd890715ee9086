"""Values that are nested beyond the limit are refused before Arrow follows them."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from merlin.loader import Batch, ColumnSelector, Dataset
from merlin.loader.sources.frames import to_arrow


def nested(depth, wrap=lambda inner: [inner]):
    value = 1
    for _ in range(depth):
        value = wrap(value)
    return value


def holding_itself():
    value = []
    value += [value] * 100
    return value


def objects(*items):
    array = np.empty(len(items), object)
    for place, item in enumerate(items):
        array[place] = item
    return array


COLUMNS = {
    "lists": lambda: [nested(100_000)],
    "tuples after numbers": lambda: [1, None, nested(34, lambda inner: (inner,))],
    "dicts": lambda: [nested(900, lambda inner: {"a": inner})],
    "itself": holding_itself,
    "after NaN": lambda: pd.Series(objects(float("nan"), nested(100_000))),
    "array": lambda: objects(objects(nested(100_000))),
    "series": lambda: pd.Series(objects([1], nested(100_000))),
}


@pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)
@pytest.mark.parametrize("use", [Batch, Dataset, ColumnSelector("x").transform])
def test_deep_values_are_refused(use, make):
    with pytest.raises(ValueError, match="nested more than 32 deep") as caught:
        use({"x": make()})
    assert "'x'" in " ".join([str(caught.value), *getattr(caught.value, "__notes__", [])])


@pytest.mark.parametrize("first", ["a", 1, 0.5, True, ["a"], [1], [[0.5]], {"a": 1}], ids=str)
@pytest.mark.parametrize("deep", [nested(100_000), {"b": nested(100_000)}], ids=["list", "dict"])
@pytest.mark.parametrize("wrap", [list, pd.Series])
def test_a_deep_value_after_many_plain_ones_is_refused_too(first, deep, wrap):
    with pytest.raises(ValueError, match="'x'"):
        Dataset({"x": wrap(objects(*[first] * 100, deep))})


@pytest.mark.parametrize(
    "values",
    [
        [1, None],
        [1, 2.5],
        [True, None],
        [None],
        [[], [None]],
        [(1,), None, [2.5]],
        [[[1], []], [None]],
        [np.ones(1, "f"), [1]],
        [2.5, 1],
        [[], None, [2.5, None], [1], [np.float32(1)]],
        [["a", None], None, []],
        [["a"], [b"\xff"]],
        [[0.5], np.ones(1)],
        pd.Series([[float("nan"), 1], [2]]),
        pd.Series([[0.5, float("nan")], None]),
        pd.Series([1, float("nan")], dtype=object),
        pd.Series([[1], float("nan")]),
    ],
    ids=str,
)
def test_the_type_is_the_one_that_arrow_would_find(values):
    assert to_arrow(values).equals(pa.array(values))


@pytest.mark.parametrize(
    ("first", "last"),
    [(1, 2.0), ([1], [2.0]), (["a"], [b"b"]), (None, 1), ([], [1]), (np.int8(1), 1), (1, np.nan)],
    ids=str,
)
@pytest.mark.parametrize("wrap", [list, pd.Series])
def test_a_late_value_has_its_say_in_the_type(first, last, wrap):
    values = wrap(objects(*[first] * 100, last))
    assert to_arrow(values).to_string() == pa.array(values).to_string()
    assert to_arrow(values).type == pa.array(values).type


@pytest.mark.parametrize("use", [Batch, ColumnSelector("x").transform])
@pytest.mark.parametrize("wrap", [list, pd.Series])
def test_dicts_are_refused_briefly_however_many_keys_they_have(use, wrap):
    with pytest.raises(TypeError, match="got a struct") as caught:
        use({"x": wrap([[{str(key): 1} for key in range(5000)]])})
    assert len(str(caught.value)) < 1000


def test_values_at_the_limit_are_read():
    assert Batch({"x": [nested(32)]})["x"].to_list() == [nested(32)]
    assert len(Dataset({"x": [nested(32)]}).schema["x"].shape) == 33
