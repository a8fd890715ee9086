"""An expression is a plain value, which is written, shown and stored without loss."""

import datetime
import json
import pickle

import numpy as np
import pandas as pd
import pytest

from merlin.loader import col, count, lit, when
from merlin.loader.expressions import term_of, terms

a, b = col("a"), col("b")
PLUS_TWO = datetime.timezone(datetime.timedelta(hours=2))
WRITTEN = [
    (1 - a) // -b % 3,
    ~((a > 1) | a.is_null()) & b.is_in({"y", "x"}),
    when(a < 0).then(lit("low")).when(b).then("b"),
    a.clip(0).cast("float32").fill_null(b).log1p().list.diff().list.contains(b),
    a.sum() / (count() + b.count()),
    a.fill_null(b"\xff") == -0.0,
    a - datetime.datetime(2024, 5, 6, 7, tzinfo=PLUS_TWO) < datetime.timedelta(-1, 2, 3),
    a.is_in([datetime.date(1969, 2, 3), datetime.time(1, 2), datetime.datetime(9999, 1, 1)]),
]


@pytest.mark.parametrize("expression", WRITTEN, ids=range(len(WRITTEN)))
def test_text_json_and_pickle_give_the_same_tree(expression):
    stored = json.dumps(terms.to_json(expression.term), allow_nan=False)
    assert terms.from_json(json.loads(stored)) == expression.term
    assert pickle.loads(pickle.dumps(expression)).term == expression.term
    assert eval(repr(expression)).term == expression.term


@pytest.mark.parametrize(
    "value",
    [np.inf, pd.Timestamp(1, tz="Asia/Tokyo"), pd.Timedelta(-1), np.timedelta64(3, "h")],
    ids=str,
)
def test_json_keeps_a_constant(value):
    stored = json.dumps(terms.to_json(lit(value).term), allow_nan=False)
    assert terms.from_json(json.loads(stored)).value == value


def test_constants_of_different_types_are_different_terms():
    assert len({lit(one).term for one in (0, 0.0, -0.0, False, np.int8(0))}) == 4
    assert (np.float32(2) * a).term == (2.0 * a).term


def test_aggregates_are_found_and_replaced():
    term = (a.sum() / (count() + a.sum())).term
    assert terms.aggregates(term) == [a.sum().term, count().term]
    assert terms.replaced(term, {a.sum().term: b.term}) == (b / (count() + b)).term


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: a > 1 and b > 1, r"Write &, \| and ~"),
        (lambda: 1 < a < 5, "in brackets"),
        (lambda: a == None, "is_null"),  # noqa: E711
        (lambda: a.is_in(b), "list.contains"),
        (lambda: a.is_in("xy"), "a list of constants"),
        (lambda: a + range(2), "A constant in an expression is"),
        (lambda: a + when(b), "without its then"),
        (lambda: col(["a"]), "the name of one column"),
        (lambda: term_of("a > 1", "where"), "where must be an expression"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(write, message):
    with pytest.raises(TypeError, match=message):
        write()


def test_an_unknown_function_in_json_is_refused():
    with pytest.raises(ValueError, match="needs a later release"):
        terms.from_json(["cbrt", None, ["col", "a"]])
