"""Ids to their places in a vocabulary."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from merlin.loader.arguments import check_integer
from merlin.loader.arrays.device import Device
from merlin.loader.columns import ScalarColumn
from merlin.loader.columns.convert import is_vacant
from merlin.loader.ops import on_device
from merlin.loader.ops.base import ValueOperator, as_codes, with_codes
from merlin.loader.ops.vocabulary import read_ids
from merlin.loader.schema import ColumnSchema
from merlin.loader.tables.index import IdIndex


class _Coding(NamedTuple):
    vocabulary: IdIndex
    start: int
    unknown: int


class Categorify(ValueOperator[_Coding]):
    """Gives `vocabulary[i]` the code `start + i`, and every other id the code `unknown`.

    `vocabulary` holds integers or strings: an array, a list, or the path of a `.npy` file, of a
    Parquet file with one column, or of a `.txt` file with one string a line.
    """

    def __init__(self, vocabulary: Any, start: Any = 1, unknown: Any = 0, *, columns: Any = None):
        super().__init__(columns, vocabulary=vocabulary, start=start, unknown=unknown)

    def _settle(self, vocabulary: Any, start: Any, unknown: Any) -> _Coding:
        start = check_integer("start", start, 0, 2**62)
        unknown = check_integer("unknown", unknown, -1, 2**62)
        if isinstance(vocabulary, Integral):
            raise TypeError(
                f"A vocabulary lists the ids in the order of their codes, got {vocabulary}. A dict "
                "gives one for each column; for a dict of id to code, use sorted(ids, key=ids.get)."
            )
        return _Coding(IdIndex(read_ids(vocabulary), "vocabulary"), start, unknown)

    def _describe(self, column: ColumnSchema, coding: _Coding) -> ColumnSchema:
        coding.vocabulary.check(column)
        last = coding.start + len(coding.vocabulary) - 1
        return with_codes(column, min(0, coding.unknown), max(0, last, coding.unknown))

    def _map(self, values: ScalarColumn, coding: _Coding, name: str) -> ScalarColumn:
        if is_vacant(values):
            codes = np.zeros(values._data.shape, np.int64)
        else:
            rows = coding.vocabulary.find(values)
            codes = np.where(rows < 0, coding.unknown, rows + coding.start)
        return as_codes(codes, values.valid, 0 if coding.start else coding.unknown)

    def _map_on_device(
        self, device: Device, values: ScalarColumn, coding: _Coding
    ) -> ScalarColumn | None:
        return on_device.categorify(device, values, *coding)
