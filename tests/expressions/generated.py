"""Seeded tables, and random expressions that are written once for us and once for Polars."""

import operator
import random

import numpy as np
import pyarrow as pa

import merlin.loader as ours

NUMBERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "f4", "f8"]
ARITHMETIC = [
    getattr(operator, name) for name in ["add", "sub", "mul", "truediv", "floordiv", "mod"]
]
COMPARISONS = [getattr(operator, name) for name in ["eq", "ne", "lt", "le", "gt", "ge"]]
WORDS = ["", "a", "ab", "é"]


def table(seed, rows=300):
    """Small numbers, so that zeros and ties are common. Every other seed has no nulls."""
    rng = np.random.default_rng(seed)

    def nullable(values):
        return pa.array(values, mask=rng.random(len(values)) < 0.2 * (seed % 2))

    def lists(values):
        return pa.LargeListArray.from_arrays(offsets, nullable(values))

    columns = {name: rng.integers(0 if name[0] == "u" else -5, 6, rows) for name in NUMBERS}
    for name in "f4", "f8":
        columns[name] = columns[name] / 2
        columns[name][rng.integers(rows, size=9)] = [np.nan, np.inf, -np.inf] * 3
    columns = {name: values.astype(name) for name, values in columns.items()}
    columns |= {name: rng.random(rows) < 0.5 for name in "pq"}
    columns |= {name: rng.choice(WORDS, rows) for name in "st"}
    offsets = np.cumsum([0, *rng.integers(5, size=rows)])
    items = rng.integers(-5, 6, (2, offsets[-1]))
    nested = {"ints": lists(items[0]), "floats": lists(items[1] / 4)}
    return pa.table({name: nullable(values) for name, values in columns.items()} | nested)


class Writer:
    """The same seed gives the same expression in either library."""

    def __init__(self, seed, library=ours):
        self.pick, self.library, self.col = random.Random(seed).choice, library, library.col

    def expression(self, depth=3):
        return self.pick([self.number, self.number, self.condition, self.items, self.text])(depth)

    def number(self, depth):
        if not depth:
            return self.col(self.pick(NUMBERS))
        x, pick, depth = self.number(depth - 1), self.pick, depth - 1
        return pick(
            [
                lambda: pick(ARITHMETIC)(x, self.number(depth)),
                lambda: pick(ARITHMETIC)(x, self.number(0)),
                lambda: pick(ARITHMETIC)(x, pick([0, 2, -4, 256, 0.5])),
                lambda: pick(ARITHMETIC)(pick([1, -7, 2.5]), x),
                lambda: getattr(x, pick(["abs", "floor", "sqrt"]))(),
                lambda: x.clip(*pick([(1, 3), (None, 2), (1, None)])),
                lambda: x.cast(self._type("Float64")).clip(self.col("i1"), 7),
                lambda: -x.cast(self._type("Float32")),
                lambda: x.fill_null(pick([3, 0.5, self.number(depth)])),
                lambda: self._when(depth).then(x).otherwise(pick([0, self.number(depth)])),
                lambda: self._when(0).then(x).when(self.condition(0)).then(self.number(0)),
                lambda: x * self._when(depth).then(2).otherwise(1),
                lambda: x * self.condition(depth),
                lambda: x + getattr(self.items(depth).list, pick(["sum", "mean"]))(),
            ]
        )()

    def condition(self, depth):
        if not depth:
            return self.col(self.pick("pq"))
        pick, depth = self.pick, depth - 1
        return pick(
            [
                lambda: self._compared(self.number(depth), self.number(depth)),
                lambda: self._compared(self.number(depth), self.library.lit(pick([0, 2, -1, 1.5]))),
                lambda: pick(COMPARISONS)(self.text(depth), pick(["a", self.text(0)])),
                lambda: self.condition(depth) & self.condition(depth),
                lambda: self.condition(depth) | self.condition(depth),
                lambda: ~self.condition(depth),
                lambda: pick([self.number, self.text, self.condition])(depth).is_null(),
                lambda: self.number(depth).is_nan(),
                lambda: self.col("i8").is_in(pick([[1, 4], [], list(range(-20, 20, 2))])),
                lambda: self.text(depth).is_in(["a", "é"]),
                lambda: self.condition(depth).fill_null(pick([True, False])),
                lambda: self.col("ints").list.contains(self.col("i8")),
                lambda: self.items(depth).list.len() > 2,
            ]
        )()

    def items(self, depth):
        if not depth:
            return self.col(self.pick(["ints", "floats"]))
        x, pick = self.items(depth - 1), self.pick
        return pick(
            [
                lambda: pick(ARITHMETIC[:3])(x, self.items(0)),
                lambda: self.col(pick(["i8", "f8"])) - x,
                lambda: x / 2,
                lambda: x.list.diff(),
            ]
        )()

    def text(self, depth):
        if not depth:
            return self.col(self.pick("st"))
        x, word = self.text(depth - 1), self.library.lit(self.pick(WORDS))
        return self.pick([x.fill_null("?"), self._when(depth - 1).then(word).otherwise(x)])

    def _when(self, depth):
        return self.library.when(self.condition(depth))

    def _type(self, name):
        return name if self.library is ours else getattr(self.library, name)

    def _compared(self, x, y):
        """Polars puts NaN above all numbers. For us it meets only `!=`, as in the other filters."""
        compare = self.pick(COMPARISONS)
        if self.library is ours:
            return compare(x, y)
        has_nan = (x.is_nan() | y.is_nan()) & x.is_not_null() & y.is_not_null()
        return self.library.when(has_nan).then(compare is operator.ne).otherwise(compare(x, y))
