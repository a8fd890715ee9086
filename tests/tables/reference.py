"""Lookups in plain Python, and the ways to run the operator that the tests share."""

import numpy as np
import pyarrow as pa

from merlin.loader import Batch, ColumnSelector, Dataset


def apply(*operators, **columns):
    """The vectors that a chain of operators gives for one batch."""
    node = ColumnSelector("*")
    for operator in operators:
        node = node >> operator
    return node.transform(Batch(columns))["embeddings"]


def dataset(**columns):
    return Dataset(pa.table(columns), fill_null=dict.fromkeys(columns.keys() & {"id"}, 0))


class Reference:
    def __init__(self, table, ids=None, unknown=0):
        self.table = np.asarray(table, np.float64)
        self.rows = None if ids is None else {key: row for row, key in enumerate(ids)}
        self.zeros = np.zeros(self.table.shape[1])
        self.unknown = self.zeros + unknown

    def absent(self, key):
        return key is None or (self.rows is None and key < 0)

    def vector(self, key):
        if self.absent(key):
            return self.zeros
        row = key if self.rows is None else self.rows.get(key)
        return self.unknown if row is None else self.table[row]

    def vectors(self, keys):
        return np.reshape([self.vector(key) for key in keys], (len(keys), len(self.zeros)))

    def sequences(self, lists, length):
        return np.array([self.vectors([*keys, *[None] * length][:length]) for keys in lists])

    def pooled(self, lists, combiner, weights=None):
        weights = weights or [[1] * len(keys) for keys in lists]
        return np.array([self._bag(*pair, combiner) for pair in zip(lists, weights, strict=True)])

    def _bag(self, keys, weights, combiner):
        pairs = [(key, w) for key, w in zip(keys, weights, strict=True) if not self.absent(key)]
        total = sum((w * self.vector(key) for key, w in pairs), self.zeros)
        divisor = {
            "sum": 1,
            "mean": sum(w for _, w in pairs),
            "sqrtn": sum(w * w for _, w in pairs) ** 0.5,
        }[combiner]
        return total / divisor if divisor else self.zeros
